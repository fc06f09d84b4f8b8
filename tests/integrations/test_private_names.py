"""We override private methods of transformers and PyTorch. If an upgrade renamed one, ours would silently not run."""

import importlib
import inspect
import pkgutil
from enum import Enum
from pkgutil import resolve_name

import pytest
from helpers import python
from transformers import GenerationMixin

import transformers_xl as xl
from transformers_xl.integrations.registration import REPLACEMENTS

OVERRIDES = {
    "RecurrentPreTrainedModel": "_can_set_attn_implementation _init_weights _initialize_weights",
    "TransfoXLPreTrainedModel": "_init_weights",
    "XLNetPreTrainedModel": "_init_weights",
    "TransfoXLLMHeadModel": "_prepare_attention_mask_for_generation",
    "MemoryGenerationMixin": "_supports_default_dynamic_cache _prepare_cache_for_generation _sample _beam_search "
    "_valid_auto_compile_criteria _update_model_kwargs_for_generation _expand_inputs_for_generation "
    "_get_stopping_criteria _prepare_model_inputs",
    "RecurrentTokenizer": "_add_tokens _get_padding_truncation_strategies _encode_plus",
    "TransfoXLTokenizer": "_encode_plus _decode _save_pretrained",
    "XLNetTokenizer": "_save_pretrained",
    "BaseTrainer": "_init_training_state _prepare_for_training _issue_warnings_after_load _run_epoch _evaluate "
    "_load_optimizer_and_scheduler _get_output_dir _save_checkpoint _push_from_checkpoint",
    "MemoryTrainer": "_get_num_items_in_batch _save_rng_state",
    "TaskTrainer": "_get_train_sampler _determine_best_metric _save _load_from_checkpoint _load_best_model",
    "Int8Quantizer": "_process_model_before_weight_loading _process_model_after_weight_loading",
    "Int8Linear": "_apply _load_from_state_dict",
    "QuestionAnsweringPipeline": "_sanitize_parameters _forward",
    "FillMaskPipeline": "_forward",
    "FeatureExtractionPipeline": "_forward",
    "InertUnpickler": "_decode_string",
    "LocalMetric": "_info",
    "GlueMetric": "_compute",
    "EntityMetric": "_compute",
    "SquadMetric": "_compute",
}


def overridden(cls):
    """Its private methods that a base class from another library also has."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("transformers_xl")]
    methods = (name for name, value in vars(cls).items() if inspect.isroutine(value))
    private = (name for name in methods if name.startswith("_") and not name.startswith("__"))
    return {name for name in private if any(name in vars(base) for base in foreign)}


def test_the_overrides_are_exactly_the_listed_ones():
    found = {}
    for info in pkgutil.walk_packages(xl.__path__, "transformers_xl."):
        if not info.name.endswith(("__main__", "kernels")):
            classes = (item for item in vars(importlib.import_module(info.name)).values() if isinstance(item, type))
            found |= {
                cls.__name__: names
                for cls in classes
                if cls.__module__ == info.name and not issubclass(cls, Enum) and (names := overridden(cls))
            }
    assert found == {name: set(methods.split()) for name, methods in OVERRIDES.items()}


def test_each_listed_function_is_wrapped_once_however_often_we_register():
    xl.register()
    rows = [row for rows in REPLACEMENTS.values() for row in rows]
    functions = [getattr(owner, row.key) for row in rows if not isinstance(owner := resolve_name(row.owner), dict)]
    assert len(functions) == 17
    for function in functions:
        assert "transformers_xl" in function.__code__.co_filename
        assert "transformers_xl" not in function.__wrapped__.__code__.co_filename


@pytest.mark.parametrize("name", ["_reorder_cache", "_update_finished_beams"])
def test_beam_search_asks_its_model_for_our_methods(name):
    assert f"self.{name}(" in inspect.getsource(GenerationMixin._beam_search)


def test_a_peft_that_we_cannot_work_with_is_reported(tmp_path):
    (tmp_path / "peft.py").write_text("class LoraModel: ...")
    finished = python("-c", "import transformers_xl; from transformers import XLNetModel", cwd=tmp_path)
    assert finished.stdout == "" and "cannot work with the installed PEFT" in finished.stderr
