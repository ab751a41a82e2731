"""What the fork server imports once, so that the processes of `cli_watched` start at once."""

import gc
from contextlib import suppress
from importlib import import_module

gc.disable()
torch = import_module("torch")
torch.set_num_threads(1)
import_module("diffattn.finetuning.training")
import_module("tests.support.processes")
with suppress(ImportError):
    import_module("bitsandbytes")  # PEFT imports it with the first adapter
    if torch.version.cuda is None:  # it would start CUDA, which does not survive a fork
        import_module("deepspeed")  # Accelerate imports it with the first model
gc.freeze()
gc.enable()
