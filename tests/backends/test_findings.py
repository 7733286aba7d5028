import pickle

from msl import Diagnostic, Finding
from msl.backends.findings import Place

DIAGNOSTIC = Diagnostic("load", "rank 1 has no threadblock")
LOCATED = Finding(DIAGNOSTIC, places=(Place(1),))


def test_a_finding_unpacks_into_three_fields():
    diagnostic, steps, safe_bytes = LOCATED
    assert (diagnostic, steps, safe_bytes) == (DIAGNOSTIC, (), None)


def test_copies_of_a_finding_keep_its_places():
    copies = [
        LOCATED.as_note(),
        LOCATED.with_detail("when called in place"),
        LOCATED.repeated(3, "rank"),
        LOCATED._replace(safe_bytes=0),
        pickle.loads(pickle.dumps(LOCATED)),
    ]
    assert [copy.places for copy in copies] == [(Place(1),)] * len(copies)
    assert Finding(DIAGNOSTIC).places == ()
