"""A gRPC client on the h2 library, which checks every frame and window that it is sent."""

import contextlib
import socket
import struct

import h2.connection
import h2.events
import numpy as np
from h2.settings import SettingCodes
from tritonclient.grpc import service_pb2

INFER = "/inference.GRPCInferenceService/ModelInfer"


def message(count=1, **parameters):
    request = service_pb2.ModelInferRequest(
        model_name="double",
        inputs=[{"name": "X", "datatype": "INT32", "shape": [count]}],
        raw_input_contents=[np.arange(count, dtype=np.int32).tobytes()],
        parameters={name: {"string_param": value} for name, value in parameters.items()},
    ).SerializeToString()
    return struct.pack(">BI", 0, len(request)) + request


class Client(contextlib.AbstractContextManager):
    def __init__(self, server, **settings):
        host, _, port = server.grpc_address.rpartition(":")
        self.socket = socket.create_connection((host, port), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes[name]: value for name, value in settings.items()})
        self.answers = {}  # by stream: its headers, and its data
        self.ended = set()
        self.others = []

    def __exit__(self, *_):
        self.socket.close()

    def begin(self, path=INFER, **headers):
        id = self.h2.get_next_available_stream_id()
        fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path}
        fields |= {"content-type": "application/grpc"}
        fields |= {name.replace("_", "-"): value for name, value in headers.items()}
        self.h2.send_headers(id, list(fields.items()), priority_weight=None if headers else 7)
        self.answers[id] = {}, bytearray()
        return id

    def call(self, data, piece=16000, pad=None, **options):
        id = self.begin(**options)
        for at in range(0, len(data), piece):
            self.h2.send_data(id, data[at : at + piece], pad_length=pad)
        self.h2.end_stream(id)
        return id

    def answer(self, id):
        while id not in self.ended:
            self.step()
        return self.answers[id]

    def step(self):
        self.socket.sendall(self.h2.data_to_send())
        data = self.socket.recv(65536)
        assert data, self.others
        for event in self.h2.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                self.answers[event.stream_id][0].update(event.headers)
            elif isinstance(event, h2.events.DataReceived):
                self.answers[event.stream_id][1].extend(event.data)
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                self.ended.add(event.stream_id)
            else:
                self.others.append(event)
