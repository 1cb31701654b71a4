"""What each method costs on the default sweep, in calls of the plain prototype classifier.

A transform's call includes its fit on the base. A slow head runs fewer episodes, and is scaled.
"""

import functools

from common import argument_parser, chosen, gaussian_classes, show
from timing import seconds

import fastproto as fp

TRANSFORMS = ["l2", "center+l2", "l2+whiten+l2", "pca", "est+l2", "lda+l2"]
# The episodes to run of each.
METHODS = dict.fromkeys(["none", *TRANSFORMS], 10_000)
METHODS |= dict.fromkeys(["episode-whiten", "episode-est+l2", "episode-lda+l2", "auto"], 3000)
METHODS |= dict.fromkeys(["ridge", "l2+logistic(C=30)", "l2+kernel", "knn", "matching"], 3000)
METHODS |= dict.fromkeys(["soft-kmeans", "bd-cspn", "laplacian-shot", "oslo"], 1000)
METHODS |= {"baseline": 320, "baseline++": 320, "pt-map": 200, "tim": 100, "alpha-tim": 8}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--features", metavar="FILE", help="a bank with train and test classes")
    args = parser.parse_args()
    split = {label: "train" if label < 64 else "test" for label in range(84)}
    made_up = gaussian_classes([100] * 64 + [600] * 20, 512)
    bank = fp.load(args.features) if args.features else fp.FeatureBank(*made_up, split=split)
    call = functools.partial(fp.evaluate, bank.to(args.device))

    def taken(method: str) -> float:
        job = functools.partial(call, transform=method, episodes=METHODS[method])
        return min(seconds(job, args.device) for _ in range(3)) * 10_000 / METHODS[method]

    plain, times = taken("none"), {name: taken(name) for name in chosen(METHODS, args.only)}
    show([{"case": name, "s": t, "prototype_calls": t / plain} for name, t in times.items()], args)


if __name__ == "__main__":
    main()
