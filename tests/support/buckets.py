"""A bucket on a stand-in for S3."""

import botocore.session


class Bucket:
    def __init__(self, endpoint, name):
        self.endpoint, self.name = endpoint, name
        self.env = {"AWS_ENDPOINT_URL": endpoint}
        self.client = botocore.session.get_session().create_client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=name)

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def upload(self, root, under=""):
        for path in (root / under).rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(root)), path.read_bytes())
