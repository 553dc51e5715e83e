import mosec
from compute import WORKLOAD, decode, encode, load


class Model(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.model = load()

    def deserialize(self, data):
        return decode(data)

    def forward(self, data):
        return self.model(data) if WORKLOAD["batch"] > 1 else self.model([data])[0]

    def serialize(self, data):
        return encode(data)


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Model, WORKLOAD["instances"], WORKLOAD["batch"], max_wait_time=1)
    server.run()
