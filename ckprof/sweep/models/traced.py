"""Lists the layers of any model that `transformers` can build, from a trace in a child process."""

import importlib.util
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from ckprof.child import Child, ChildLost
from ckprof.core.errors import UsageError, suggest
from ckprof.core.values import Integer, quoted
from ckprof.sweep.models.config import Config
from ckprof.sweep.models.defaults import DEFAULTS
from ckprof.sweep.models.layers import Layer, Norm, Trace, of_text

_MOST_SECONDS, _MOST_LAYERS = 600, 1000


class TracedModel:
    def __init__(self, file: Config, tp: int) -> None:
        self.config, self.type = of_text(file)
        self.config.get(Integer(0, _MOST_LAYERS), "num_hidden_layers", "num_layers", "n_layer")
        name = quoted(str(file.values.get("model_type") or self.type))
        if absent := [x for x in ("torch", "transformers") if not importlib.util.find_spec(x)]:
            raise UsageError(
                f"the architecture {name} is not known here, and tracing it takes "
                f"`pip install {' '.join(absent)}`; {suggest(self.type, DEFAULTS)}"
            )
        if tp > 1:
            raise UsageError(f"--tp is not for {name}, but for {', '.join(DEFAULTS)}")
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        values = {"model_type": self.type, **file.values}
        with closing(Child(f"{__package__}.tracer:Tracer", "its process", environment)) as child:
            try:
                self._trace: Trace = child.call("trace", values, timeout=_MOST_SECONDS)
            except (ChildLost, UsageError) as error:
                cause = str(error).removesuffix("; see --timeout")
                raise UsageError(f"the architecture {name} cannot be traced: {cause}") from None

    def layers(self) -> Iterator[Layer]:
        return iter(self._trace.layers)

    def paths(self, layer: Layer) -> list[list[str]]:
        return self._trace.layers[layer]

    def norms(self) -> list[Norm]:
        return self._trace.norms

    def attentions(self) -> list[Mapping[str, Any]]:
        return self._trace.attentions

    @property
    def notices(self) -> list[str]:
        left_out = self._trace.left_out.items()
        return [f"{count} of its GEMMs are left out: {why}" for why, count in left_out]
