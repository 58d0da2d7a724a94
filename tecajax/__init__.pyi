from . import losses, methods, trainable
from .core.adaptation import Info, State, adapt_step, init, predict, reset
from .core.batch import Batch, Outcome
from .core.collapse import CollapseWatch
from .core.export import enhance, export
from .core.fisher import estimate_fisher
from .core.switch import switch_logits
from .core.transforms import spus
from .errors import InputError
from .evaluation.method_checks import check_method
from .evaluation.method_evaluation import evaluate_method
from .evaluation.results import RunResult
from .method import Method
from .methods.block_statistics import estimate_block_statistics
from .methods.registry import register_method
from .models.function import from_function
from .models.linen import from_flax
from .models.model import Model
from .models.nnx import from_nnx
from .models.pixels import pad_batch
from .models.pytorch.conversion import from_torch
from .storage.loading import load_classifier, load_enhancer, load_flow, load_head
from .storage.model_files import save_model
from .storage.pytorch.onnx_export import save_onnx
from .storage.pytorch.weights_export import export_state_dict, save_torch
from .storage.states import restore, save

__all__ = [
    "Batch",
    "CollapseWatch",
    "Info",
    "InputError",
    "Method",
    "Model",
    "Outcome",
    "RunResult",
    "State",
    "adapt_step",
    "check_method",
    "enhance",
    "estimate_block_statistics",
    "estimate_fisher",
    "evaluate_method",
    "export",
    "export_state_dict",
    "from_flax",
    "from_function",
    "from_nnx",
    "from_torch",
    "init",
    "load_classifier",
    "load_enhancer",
    "load_flow",
    "load_head",
    "losses",
    "methods",
    "pad_batch",
    "predict",
    "register_method",
    "reset",
    "restore",
    "save",
    "save_model",
    "save_onnx",
    "save_torch",
    "spus",
    "switch_logits",
    "trainable",
]
