"""The same training without this project's engine. `speed.py` runs each as a program."""
