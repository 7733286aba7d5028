import pytest

from msl import MslError
from msl.planner.job_file import read_job
from tests.planner.jobs import EXAMPLES, GIB, job, tables, toml

CLEAN = toml(tp=2, order="tp-dp-pp", precision="bf16", gated=False, target="azure")


def comparable(file):
    read = read_job(file).job
    return read._replace(topology=read.topology.name)


def error_of(source):
    with pytest.raises(MslError) as raised:
        read_job(source).single_job()
    return raised.value.diagnostics[0]


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (CLEAN, "utf-8-sig", "\r\n"),
        (CLEAN, "utf-16", "\r\n"),
        (CLEAN.upper(), "utf-8", "\n"),
        (CLEAN.title(), "utf-8", "\n"),
        (CLEAN.replace("_", "-").replace(" = ", "\xa0=\t"), "cp1252", "\r"),
        (CLEAN.replace('"bf16"', '"BFloat16"').replace("80 GiB", "80gb"), "utf-8", "\n"),
    ],
)
def test_case_encoding_and_line_ends_do_not_matter(script, text, encoding, newline):
    assert comparable(script(text, "other.toml", encoding, newline)) == comparable(
        script(CLEAN, "a.toml")
    )


def test_defaults():
    read = job(nodes=2, tp=2)
    assert (read.memory, read.data_ranks, read.microbatches) == (80 * GIB, 8, 8)
    assert (read.model.layers[0].attention.kv_heads, read.model.layers[0].attention.head_width) == (
        32,
        128,
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("layers =", "Layres =", "model.layres is not a known key; did you mean 'layers'?"),
        ("width = 4096", "hidden_size = 4096", "did you mean 'width'?"),
        ("heads = 32", "seq_len = 32", "did you mean 'sequence' in [training]?"),
        ("tp = 2", "tensor_model_parallel_size = 2", "did you mean 'tp'?"),
        ("tp = 2", "expert_tensor_parallel_size = 2", "did you mean 'etp'?"),
        ("tp = 2", "edp = 2", "it is the ranks divided by etp, ep and pp"),
        ("batch = 64", "pp = 2", "training.pp belongs in [parallel]"),
        ("[model]", "pp = 2\n[model]", "pp belongs in [parallel]"),
        ("[parallel]", "[paralel]", "did you mean 'parallel'?"),
        ("tp = 2", 'tp = "2"', 'parallel.tp must be an integer from 1 to 1,024, not "2"'),
        ("tp = 2", "tp = 2.0", "parallel.tp must be an integer from 1 to 1,024, not 2.0"),
        ("tp = 2", "tp = true", "parallel.tp must be an integer from 1 to 1,024, not true"),
        ("tp = 2", "tp = []", "parallel.tp must be an integer from 1 to 1,024, not []"),
        ("tp = 2", "tp = [2, 4]", "search them with --search"),
        ("tp = 2", "etp = 2", "the model has none"),
        ("tp = 2", "zero = 4", "from 0 to 3"),
        ("tp = 2", "tp =", "not valid TOML"),
        ('"80 GiB"', "80", 'a size with its unit, in quotes, such as "80 GiB"'),
        ('"80 GiB"', '"80"', "a size with its unit"),
        ('"80 GiB"', '"80 gigs"', "a size with its unit"),
        ('"80 GiB"', '"80 B"', "too small"),
        ('"bf16"', '"int4"', "training.precision must be one of bf16, fp16, fp32"),
        ('"tp-dp-pp"', '"tp-tp"', "each at most once"),
        ('"dgx_a100"', '"dgx_a10"', "did you mean dgx_a100?"),
        ('"dgx_a100"', '"ring(x)"', "ring"),
        ('"dgx_a100"', '"-"', "is not a file"),
        ('target = "azure"', "nodes = 129", "1,032 GPUs, but msl plans for at most 1,024"),
        ("gated = false", 'gated = "no"', "true or false"),
        ("gated = false", "kv_heads = 5", "does not divide the 32 heads"),
        ("gated = false", "top_k = 2", "'experts' does not give their number"),
        ("gated = false", "dense_layers = [8]", "beyond the 8 layers"),
        ("gated = false", 'config = "absent.json"', "paths start at the job file"),
        ("heads = 32", "heads = 33", "give head_width"),
        ("version = 1", "version = 2", "this msl reads version 1"),
    ],
)
def test_an_error_is_named_at_its_line(script, old, new, words):
    error = error_of(script(CLEAN.replace(f"{old}", new, 1), "job.toml"))
    assert words in str(error)
    assert error.site == ("job.toml", CLEAN[: CLEAN.index(old)].count("\n") + 1)


def test_a_missing_key_is_blamed_on_its_table(script):
    error = error_of(script(toml(batch=None), "job.toml"))
    assert error.message.startswith("training.batch is missing; it is the number")
    assert error.site.line == toml().split("\n").index("[training]") + 1
    assert "begins with `version = 1`" in error_of(script("", "empty.toml")).message


def test_an_item_of_a_list_is_named_at_its_own_line(script):
    text = CLEAN.replace("tp = 2", 'TP = [\n  2,\n  "four",\n]')
    error = error_of(script(text, "job.toml"))
    assert error.message.startswith("parallel.tp[1] must be an integer")
    assert error.site.line == text.split("\n").index('  "four",') + 1


def test_a_dotted_key_is_named_at_its_line(script):
    text = toml().replace("[model]", "parallel.tp = 2\nparallel.zero = 4\n[model]")
    error = error_of(script(text, "job.toml"))
    assert (error.site.line, error.message.split()[0]) == (3, "parallel.zero")


def test_keys_that_differ_only_in_case(script):
    assert "is given twice" in error_of(script(CLEAN + "TP = 4\n", "job.toml")).message


def test_a_dict_is_checked_like_a_file():
    assert "model.top_k is more than the 8 experts" in error_of(tables(experts=8, top_k=9)).message
    assert "must be a table" in error_of({"version": 1, "model": "llama"}).message
    assert error_of(3).code == "bad-argument"


def test_paths_start_at_the_job_file(script):
    script("version = 1\ngpus = 4", "jobs/four.toml")
    script("version = 1\ngpus = 2", "four.toml")
    assert read_job(script(toml(topology="four.toml"), "jobs/job.toml")).job.gpus == 4


def test_an_error_in_the_machine_file_is_blamed_on_that(script):
    script("version = 1\ngpus = 0", "m.toml")
    assert error_of(script(toml(topology="m.toml"), "job.toml")).site == ("m.toml", 2)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("dense-70b", 70.6), ("mixtral", 46.7), ("experts-256", 671.0), ("search-1024", 235.1)],
)
def test_the_examples_have_their_models_published_sizes(name, billions):
    assert round(read_job(EXAMPLES / f"{name}.toml").job.model.parameters / 1e9, 1) == billions
