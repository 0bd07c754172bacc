"""Peak memory of a full-size LoRA with its whole text encoder, in fp16 at 256 px on the CPU, from loading to export.

    python benchmarks/peak_memory.py WORK_FOLDER sd35|klein|wan [PRECISION]

Most CPUs have no fp16 arithmetic, and torch is then a hundred times slower. So each fp16 matrix product is done
through fp32 here. All that is stored stays fp16, and the passing copies count against the peak.
"""

import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from bench import prepare
from contenders import PROMPT
from torch.utils._python_dispatch import TorchDispatchMode

from diffusion_kit import Config, train

SLOW = ("mm", "addmm", "bmm", "_scaled_dot_product_flash_attention_for_cpu_backward")


class ThroughFp32(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in SLOW or args[0].dtype != torch.float16:
            return function(*args, **kwargs or {})
        answer = function(*(x.float() if torch.is_tensor(x) else x for x in args), **kwargs or {})
        return answer.half() if torch.is_tensor(answer) else tuple(x.half() for x in answer)


work, model, precision = Path(sys.argv[1]).resolve(), sys.argv[2], [*sys.argv[3:], "fp16"][0]
prepare(work, model)
with tempfile.TemporaryDirectory(dir=work) as folder, ThroughFp32():
    config = Config(model=work / model, data=work / "data", resolution=256, precision=precision, device="cpu", steps=2)
    config = config.replace(preview_every=2, preview_steps=1, preview_prompts=[PROMPT])
    config = config.replace(gradient_checkpointing=model != "sd35")  # a machine with room would not choose it
    if model == "wan":
        config = config.replace(data="practice-clips", frames=9, buckets=False)
    run = train(config.replace(out=f"{folder}/run", cache_dir=f"{folder}/cache"))
    assert run.config.t5 is not False and run.state == "finished" and list(run.previews) == [0, 2]
print(f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB (of 10⁹ bytes)")
