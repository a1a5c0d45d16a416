"""Take the library's own model out of MLflow's wrapper."""

from typing import Any

_ATTRIBUTES = ("sklearn_model", "xgb_model", "lgb_model", "pytorch_model")


def raw_model(model: Any) -> Any:
    """A folder's requirements.txt pins the MLflow that saved it, which may have no `get_raw_model` yet."""
    if hasattr(model, "get_raw_model"):
        return model.get_raw_model()
    wrapper = model._model_impl
    return next((getattr(wrapper, name) for name in _ATTRIBUTES if hasattr(wrapper, name)), wrapper)
