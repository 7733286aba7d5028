"""Compares msl's reading of config.json files with the models that transformers builds from them.

transformers is no dependency of msl: install it, with torch, to run this. Models are built on the
meta device, so nothing is downloaded or allocated. Without files, every family of causal or
multimodal language model is tried, as transformers saves it and in several other forms. The exit
status is 1 if a size is wrong without a warning, or if a layer's buffer in FSDP2 is not among the
planned sizes.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import MslError
from msl.planner.config_file import family_named
from msl.planner.job import PipelineStage
from msl.planner.job_file import JobFile, read_job
from msl.planner.sharding import dense_units, elements_of, rounded_up

TOLERANCE = 0.005
SHARDINGS = 8, 24, 64
JOB = {
    "version": 1,
    "training": {"sequence": 1024, "batch": 8},
    "machine": {"topology": "dgx_h100", "memory": "80 GiB"},
    "parallel": {"zero": 3},
}
OTHER_MODELS = re.compile(r"vision|visual|audio|image|multi_?modal|mm_")
TEXT_MODEL = re.compile(r"language_model|text_model")
SIZE_KEY = re.compile(r"size|dim|rank|expert|layer|head|inner|n_embd|d_model|moe|mamba|expand")
NOT_VARIED = re.compile(r"token|chunk|window|group$|max_")
NOT_FLIPPED = "use_cache", "return_dict", "output_attentions", "output_hidden_states"
LAYER_KEYS = "num_hidden_layers", "n_layer", "n_layers"

Table = dict[str, Any]
Shapes = dict[str, list[int]]


class Case(NamedTuple):
    """A config.json, and the shape of each parameter of the model that transformers builds."""

    family: str
    form: str
    config: Table
    shapes: Shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="config.json files")
    add("--families", nargs="+", metavar="NAME", help="try only these values of model_type")
    add("--each-key", action="store_true", help="also change each size and switch; this is slow")
    add("--save", type=Path, metavar="FILE", help="keep what transformers builds")
    words = "compare with what --save kept, which needs no transformers"
    add("--load", type=Path, metavar="FILE", help=words)
    options = parser.parse_args()
    cases: list[Case] = []
    if options.load:
        cases += (Case(*json.loads(line)) for line in options.load.read_text().splitlines())
    else:
        with open(options.save or os.devnull, "w", encoding="utf-8") as saved:
            for case in build_cases(options.files, options.families, options.each_key):
                cases.append(case)
                print(json.dumps(case), file=saved, flush=True)
    outcomes: dict[str, list[str]] = {}
    for case in cases:
        outcome, details = compare(case)
        outcomes.setdefault(case.family, []).append(outcome)
        if outcome != "right":
            print(f"{outcome}: {case.family}, {case.form}: {details}")
    counts = Counter(outcome for each in outcomes.values() for outcome in each)
    print(f"\n{len(cases):,} files of {len(outcomes)} families; right is within {TOLERANCE:.1%}")
    for outcome, count in counts.most_common():
        print(f"{count:7,} {outcome}")
    always = sum(all(o.startswith("right") for o in each) for each in outcomes.values())
    print(f"{always} families are right in every file")
    sys.exit(1 if counts["WRONG"] or counts["WRONG BUFFER"] else 0)


def build_cases(files: list[Path], families: list[str] | None, each_key: bool) -> Iterator[Case]:
    import transformers
    from transformers.models.auto import modeling_auto

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    forms = [
        (str(file), "as given", json.loads(file.read_text(encoding="utf-8"))) for file in files
    ]
    if not files:
        encoders = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        decoders = [f for f in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if f not in encoders]
        multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        decoders += (f for f in multimodal if f not in decoders)
        for family in families or decoders:
            forms += ((family, *form) for form in forms_of(family, each_key))
    for family, form, config in forms:
        if shapes := built_shapes(config):
            yield Case(family, form, config, shapes)
        elif form in ("as given", "saved"):
            print(f"transformers cannot build {family}, {form}")


def forms_of(family: str, each_key: bool) -> Iterator[tuple[str, Table]]:
    """The family's config as it is saved, with nothing but its name, and with other dimensions."""
    from transformers import AutoConfig

    try:
        saved = json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False))
    except Exception:  # some families have no usable defaults
        return
    yield "saved", saved
    yield "bare", {"model_type": family}
    if "text_config" in saved:
        return
    # Without its lists, a family falls back on its rule for each layer.
    scalars = {key: value for key, value in saved.items() if not isinstance(value, list)}
    scalars.pop("per_layer_config", None)
    small = scalars | {key: 7 for key in LAYER_KEYS if key in saved}
    unset = {"head_dim": 64, "num_key_value_heads": 4, "n_routed_experts": 8}
    unset |= {"num_experts_per_tok": 2, "n_shared_experts": 1}
    small |= {key: value for key, value in unset.items() if saved.get(key, 0) is None}
    yield "7 layers", small
    if not each_key or family_named(family) is None:
        return
    # Given alone, a key shows which of the others' defaults follow from it.
    alone = {key: small[key] for key in ("model_type", *LAYER_KEYS) if key in small}
    for key, value in small.items():
        if isinstance(value, bool) and key not in NOT_FLIPPED:
            yield f"{key} = {not value}", small | {key: not value}
        elif type(value) is int and SIZE_KEY.search(key) and not NOT_VARIED.search(key):
            yield f"{key} = {2 * value or 2}", small | {key: 2 * value or 2}
            yield f"only {key} = {2 * value or 2}", alone | {key: 2 * value or 2}
    given = {"hidden_size": 1536, "num_attention_heads": 48, "num_hidden_layers": 7}
    if given.keys() <= saved.keys():
        yield "three keys", given | {"model_type": family}


@contextmanager
def saved_config(config: Table) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(config, indent=1), encoding="utf-8")
        yield file


def built_shapes(config: Table) -> Shapes | None:
    """The text model's parameters, or None if transformers rejects the config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    try:
        with saved_config(config) as file:
            loaded = AutoConfig.from_pretrained(file, trust_remote_code=False)
        is_causal = type(loaded) in AutoModelForCausalLM._model_mapping
        builder = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
        with torch.device("meta"):
            model = builder.from_config(loaded)
    except Exception:  # each family has its own ways to fail
        return None
    shapes = {name: list(each.shape) for name, each in model.named_parameters()}
    if any(TEXT_MODEL.search(name) for name in shapes):
        shapes = {n: s for n, s in shapes.items() if TEXT_MODEL.search(n) or "lm_head" in n}
    return {name: shape for name, shape in shapes.items() if not OTHER_MODELS.search(name)}


def compare(case: Case) -> tuple[str, str]:
    """The outcome of one case, and its details."""
    with saved_config(case.config) as file:
        try:
            read = read_job(JOB | {"model": {"config": str(file)}})
        except MslError as error:
            return "refused", error.diagnostics[0].message.replace(str(file), file.name)
    built = sum(map(math.prod, case.shapes.values()))
    ratio = read.job.model.parameters / built
    # These two warnings are about parts that `built` leaves out too.
    doubts = [
        w.message for w in read.warnings if not re.search("(are|is) (not )?counted[;,]", w.message)
    ]
    details = "; ".join([f"{ratio:.4f} times {built:,}", *doubts])
    if abs(ratio - 1) > TOLERANCE:
        return "warned" if doubts else "WRONG", details
    if doubts:
        return "right, with a warning", details
    if problem := next(buffer_problems(read, case.shapes), None):
        return "WRONG BUFFER", problem
    return "right", details


def buffer_problems(read: JobFile, shapes: Shapes) -> Iterator[str]:
    """Each layer whose buffer, padded as FSDP2 pads it, has a size that the planner rules out."""
    layers: dict[int, list[list[int]]] = {}
    for name, shape in shapes.items():
        if found := re.search(r"\.(\d+)\.", name):
            is_stack = "experts" in name and len(shape) > 1 and shape[0] == read.job.model.experts
            own = [shape[1:] for _ in range(shape[0])] if is_stack else [shape or [1]]
            layers.setdefault(int(found[1]), []).extend(own)
    for layer, number in {layer: n for n, layer in enumerate(read.job.model.layers)}.items():
        [gathered] = dense_units(read.job, PipelineStage(((layer, 1),), False, False))
        for ranks in SHARDINGS:
            real = sum(rounded_up(rows, ranks) * math.prod(rest) for rows, *rest in layers[number])
            if real not in (possible := elements_of(gathered.unit, ranks).possible):
                yield f"layer {number} on {ranks} ranks has {real} elements, not in {possible}"


if __name__ == "__main__":
    main()
