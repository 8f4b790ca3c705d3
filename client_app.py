"""The ClientApp. The same one runs on a simulated node and on a device."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fade_flower import strategies
from fade_flower.federation.messages import Order, read_header
from fade_flower.federation.node import Node

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    return Message(Node(context).hello(), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    order = read_header(message.content, Order)
    contribute = strategies.BY_NAME[order.settings.strategy].contribute
    return Message(Node(context).train(order, message.content, contribute), reply_to=message)
