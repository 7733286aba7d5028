import pytest

from msl import verify_file


@pytest.fixture
def findings_of(tmp_path):
    """The faults of XML text on one target; with `notes=True`, its notes instead."""

    def findings(xml, target="msccl", notes=False, **options):
        path = tmp_path / "file.xml"
        path.write_text(xml)
        found = verify_file(path, target=target, **options).findings[target]
        return [finding for finding in found if finding.is_fault != notes]

    return findings
