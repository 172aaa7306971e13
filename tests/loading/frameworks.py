"""Run under torchrun by test_frameworks.py. Each rank writes down the samples that it was given."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator

import benchlib
from tests.support import SMALL, epoch_of, samples_in

SOURCE, OUT = sys.argv[1], Path(sys.argv[2])


def loader(**options):
    return benchlib.load(SOURCE, backend="native", recipe=SMALL, batch_size=3, workers=1, **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), defaultdict(list)

    def training_step(self, batch):
        self.seen[self.current_epoch] += samples_in(batch[0])
        return self.layer(batch[0].mean()[None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(resume=None, save=None, **limits):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    every_step = lightning.pytorch.callbacks.ModelCheckpoint(
        OUT / str(save), "{step}", every_n_train_steps=2, save_top_k=-1 if save else 0
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", callbacks=[every_step], **quiet, **limits
    )
    trainer.fit(model := Model(), loader(), ckpt_path=resume)
    return model.seen


def with_accelerate():
    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(loader())
    return [epoch_of(prepared), epoch_of(prepared), len(prepared)]


if __name__ == "__main__":
    seen = {
        "whole": fit(save="whole", max_epochs=3),
        "from the middle": fit(OUT / "whole" / "step=6.ckpt", max_epochs=3),
        "from an end": fit(OUT / "whole" / "step=8.ckpt", max_epochs=3),
        "accelerate": with_accelerate(),
        "alone": epoch_of(loader(split="all", shard=False)) if dist.get_rank() == 0 else None,
    }
    (OUT / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
