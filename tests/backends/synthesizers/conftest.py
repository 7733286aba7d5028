import json

import pytest


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("synthesizers") / "schedule.json"

    def save(document):
        path.write_text(json.dumps(document, indent=1))
        return path

    return save
