from tests.releases.tables import shipped


def ask():
    return shipped("sglang")
