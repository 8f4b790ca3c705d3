import fade_flower as fade
from quickstart.task import Net, load_data

app = fade.client_app(Net, load_data)
