"""Run under torchrun by test_frameworks.py. Each rank writes down the samples that it was given."""

import json
import sys
from collections import defaultdict
from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import benchlib
from tests.support import SMALL, epoch_of, samples_in

SOURCE, OUT = sys.argv[1], Path(sys.argv[2])
FINISH = [transforms.ToTensor(), transforms.Normalize(SMALL.mean, SMALL.std)]
PHOTOS = ImageFolder(SOURCE, transforms.Compose([transforms.RandomResizedCrop(16), *FINISH]))
NINE = Subset(PHOTOS, range(9))


def loader(dataset=PHOTOS, **options):
    return benchlib.load(
        dataset, **{"shuffle": dataset is PHOTOS, "batch_size": 3, "num_workers": 1, **options}
    )


def seed_each_rank_apart(run=0):
    torch.manual_seed(dist.get_rank() + 10 * run)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), defaultdict(list)

    def training_step(self, batch):
        self.seen[self.current_epoch] += samples_in(batch[0])
        return self.layer(batch[0].mean()[None]).sum()

    def validation_step(self, batch):
        self.seen["val"] += samples_in(batch[0])

    def predict_step(self, batch):
        return samples_in(batch[0])

    def train_dataloader(self):
        return loader()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def with_lightning():
    def trainer(save=False):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            OUT / "lightning", "{step}", every_n_train_steps=2, save_top_k=-1 if save else 0
        )
        return lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", callbacks=[saving], max_epochs=3, **quiet
        )

    trainer(save=True).fit(whole := Model(), loader())
    seen = {"whole": whole.seen}
    for name, step in (("from the middle", 6), ("from an end", 8)):
        trainer().fit(model := Model(), ckpt_path=OUT / "lightning" / f"step={step}.ckpt")
        seen[name] = model.seen
    trainer().validate(model := Model(), loader(NINE), verbose=False)
    predicted = trainer().predict(model, loader(NINE))
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return seen | {
        "validated": model.seen["val"],
        "predicted": [sample for batch in predicted for sample in batch],
        "fabric": epoch_of(fabric.setup_dataloaders(loader())),
    }


def with_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    seed_each_rank_apart()
    model, train = accelerator.prepare(torch.nn.Linear(1, 1), loader())

    def epoch(batches):
        found = []
        for images, _ in batches:
            with accelerator.accumulate(model):
                found.append([samples_in(images), float(images.sum()), accelerator.sync_gradients])
        return found

    def gathered(batches):
        return [n for images, _ in batches for n in samples_in(accelerator.gather_for_metrics(images))]

    seen = {"epochs": [epoch(train), epoch(train)], "batches": len(train)}
    train.set_epoch(1)
    seen["skipped"] = epoch(accelerator.skip_first_batches(train, 3))
    seen["gathered"] = [
        gathered(accelerator.prepare(loader(NINE, batch_size=size))) for size in (1, 2, 4, 5, 64)
    ]
    sampler = torch.utils.data.RandomSampler(PHOTOS)
    seen["sampled"] = epoch_of(accelerator.prepare(loader(sampler=sampler, shuffle=None)))
    rows = DataLoader(range(20), 2, sampler=benchlib.RegressionSampler(np.arange(20.0)))
    seen["rows"] = [row for batch in accelerator.prepare(rows) for row in batch.tolist()]
    return seen


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, pixel_values, labels):
        self.seen.append([samples_in(pixel_values), float(pixel_values.sum())])
        return {"loss": self.layer(pixel_values.mean()[None]).sum(), "logits": torch.tensor(self.seen[-1][0])}


def as_keywords(images, labels):
    return {"pixel_values": images, "labels": labels}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(loader(batch_transform=as_keywords))

    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(loader(NINE, batch_size=2, batch_transform=as_keywords))


def with_trainer():
    def trainer():
        arguments = transformers.TrainingArguments(
            OUT / "trainer",
            num_train_epochs=2,
            save_steps=6,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        return Trainer(
            Recorder(), arguments, compute_metrics=lambda found: {"samples": found.predictions.tolist()}
        )

    (whole := trainer()).train()
    (resumed := trainer()).train(str(OUT / "trainer" / "checkpoint-6"))
    seen = {"whole": list(whole.model.seen), "resumed": resumed.model.seen}
    return seen | {"evaluated": whole.evaluate()["eval_samples"]}


def by_hand():
    orders = []
    for run in (0, 0, 1):
        seed_each_rank_apart(run)
        train = loader()
        if dist.get_rank() == 0:  # alone, it must hold no other rank up, nor lead it astray
            alone = epoch_of(benchlib.load(SOURCE, recipe=SMALL, split="all", shard=False))
            list(islice(train, 1))
        train.set_epoch(0)
        orders.append(epoch_of(train))
    paired = [float(images.sum()) for images, _ in loader(shard=(1, 2))]
    return {"orders": orders, "paired": paired, "alone": alone if dist.get_rank() == 0 else None}


if __name__ == "__main__":
    seen = {"lightning": with_lightning(), "by hand": by_hand()}
    seen |= {"accelerate": with_accelerate(), "trainer": with_trainer()}
    (OUT / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
