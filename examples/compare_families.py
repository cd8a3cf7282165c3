"""Fit a VAE, a flow and a GAN to the same points, and compare them on held-out points."""

from sklearn.datasets import make_moons

import ppgen


def main(**options):
    train, test = (make_moons(4000, noise=0.07, random_state=seed)[0] for seed in (0, 1))
    families = {"vae": ppgen.VAE(), "flow": ppgen.Flow(), "gan": ppgen.GAN()}
    for family in families.values():
        family.fit(train, seed=0, **options)
    print(ppgen.compare(families, test).round(3).to_string())
    ppgen.plot_comparison(families, test).savefig("compare_families.png")


if __name__ == "__main__":
    main()
