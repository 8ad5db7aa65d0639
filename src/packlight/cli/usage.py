"""What `--help` prints for `fit`, `validate` and `test`. It imports nothing, so it comes at once."""

_FIT = """\
usage: packlight fit [PATH ...] [--out DIR] [--SETTING VALUE ...]

Train a task for each PATH, named after it: a folder, a table or an archive of labelled images.
They share a pretrained DINOv2-S. With no PATH and no config, train three digit tasks.

common settings:
  --out DIR                 the run's folder (default: a new one under runs/)
  --target KIND             what they predict: class, labels, number, or normal (good images only)
  --config FILE             settings in YAML, or a name from `packlight configs`; later ones win
  --config fast             a few steps on ConvNeXt-Tiny, in a quarter of the time
  --model.backbone NAME     another network; a name like resnet18.a1_in1k is pretrained
  --plan                    print how the run would train, as JSON, and train nothing
  --model.steps N           about how many steps each task trains for
  --model.epochs N          or how many passes over its images
  --model.lr RATE           the learning rate
  --model.pack FILE         a pack to add the tasks to
  --data.image_size N       the side of the network's input in pixels, or [height, width]
  --data.batch_size N       the most images in a batch
  --ckpt_path FILE          a run's last.ckpt, to resume it
  --jobs N                  train N tasks on a base side by side; auto is one a GPU or core
  --slurm SETTINGS          send those jobs to SLURM, like '{partition: gpu}'
"""
_SCORING = "usage: packlight {} --ckpt_path RUN/last.ckpt [--SETTING VALUE ...]\n"
_MORE = """\
every setting:
  --model.help [METHOD]     of a method, PackNetTask unless another is named
  --data.help               of the images; --data.tasks.help has those of one task
  --trainer.help            of Lightning's Trainer
  --seed_everything N       the seed of the run (default: 0)
  --print_config            print them all with their values, and train nothing
"""


def usage(command: str) -> str:
    return f"{_FIT if command == 'fit' else _SCORING.format(command)}\n{_MORE}"
