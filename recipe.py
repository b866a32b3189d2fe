"""`--method fedstyle`: the plain client with other defaults."""

from federated import Client


class FedStyle(Client):
    pass
