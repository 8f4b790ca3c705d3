"""The examples of a federation, once they have been read and dealt to clients."""
