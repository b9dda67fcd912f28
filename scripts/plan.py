"""Say what is about to run, under which profile, and about how long it takes."""

import argparse

import torch

# Minutes on two cores of an AMD EPYC (Zen 5), from nothing.
_MINUTES = {
    "support": 1,
    "timing": 4,
    "mnist": 5,
    "uci": 4,
    "proportions": 3,
    "language": 24,
    "cifar100": 60,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.plan", description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=_MINUTES)
    parser.add_argument("--profile", default="paper")
    args = parser.parse_args()
    print("Plan. Finished runs are skipped, and cut ones resume or start again:")
    for name in args.experiments:
        profile, time, remark = args.profile, f"about {_MINUTES[name]} min on two cores", ""
        if profile == "quick":
            time = "under a minute"
        elif (name, profile) == ("cifar100", "paper") and torch.cuda.is_available():
            time = "hours on a GPU (not measured)"
        elif (name, profile) == ("cifar100", "paper"):
            profile = "cpu"
            remark = (
                "\n    There is no GPU, so this is the reduced recipe. On a GPU, the full protocol is"
                "\n    python -m experiments.sweep cifar100 profile=paper"
            )
        print(f"  {name:12} profile={profile:6} {time}{remark}")


if __name__ == "__main__":
    main()
