from compute import decode, encode, load

MODEL = load()


def handle(data, context):
    return data and [encode(y) for y in MODEL([decode(row["body"]) for row in data])]
