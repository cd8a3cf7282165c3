"""ppgen.GAN: mode coverage, MNIST samples, and step time against a plain PyTorch loop."""

import copy
import itertools
import resource

import torch
from torch.nn.functional import softplus

import ppgen
from benchmarks.common import (
    load_mnist,
    measure_step_seconds,
    print_header,
    print_row,
    run_benchmarks,
    run_in_subprocess,
    time_call,
    train_digit_classifier,
)

_ANGLES = torch.arange(8) * torch.pi / 4
MIXTURES = {
    "grid": (torch.cartesian_prod(*[torch.linspace(-4, 4, 5)] * 2), 0.05),
    "ring": (torch.stack([_ANGLES.cos(), _ANGLES.sin()], 1), 0.01),
}


def sample_mixture(name, seed, row_count=100_000):
    """Return draws of shape (row_count, 2) from `MIXTURES[name]`."""
    centres, sd = MIXTURES[name]
    torch.manual_seed(seed)
    return centres[torch.randint(len(centres), (row_count,))] + sd * torch.randn(row_count, 2)


def compute_mode_coverage(name, samples):
    """Return the modes covered, the fraction of samples within 3 sd of one, and their sd over the true sd."""
    centres, sd = MIXTURES[name]
    distances, nearest = torch.cdist(samples.double(), centres.double()).min(1)
    is_high_quality = distances < 3 * sd
    groups = [samples[is_high_quality & (nearest == mode)] for mode in nearest[is_high_quality].unique()]
    offsets = torch.cat([torch.zeros(0, 2), *(group - group.mean(0) for group in groups)])
    # Truncation at a radius of 3 sd shrinks the sd by a factor of 0.974.
    return len(groups), float(is_high_quality.double().mean()), float(offsets.std() / sd / 0.974)


def benchmark_modes(data_directory):
    """Report mode coverage on the grid and the ring."""
    print_header("data", "seed", "s", "modes", "high quality", "spread")
    for name, seed in [*itertools.product(["grid"], range(5)), ("ring", 0)]:
        gan, seconds = time_call(ppgen.GAN().fit, sample_mixture(name, seed), seed=seed, progress=False)
        mode_count, high_quality_fraction, sd_ratio = compute_mode_coverage(name, gan.sample(2500, seed=0))
        print_row(name, seed, f"{seconds:.0f}", mode_count, f"{high_quality_fraction:.1%}", f"{sd_ratio:.2f}")


def benchmark_losses(data_directory):
    """Report mode coverage on the grid for each adversarial loss."""
    print_header("loss", "s", "modes", "high quality", "spread")
    for loss in ("relativistic", "non_saturating", "minimax", "wasserstein"):
        gan, seconds = time_call(
            ppgen.GAN(loss=loss).fit, sample_mixture("grid", 100), seed=100, progress=False
        )
        mode_count, high_quality_fraction, sd_ratio = compute_mode_coverage("grid", gan.sample(2500, seed=0))
        print_row(loss, f"{seconds:.0f}", mode_count, f"{high_quality_fraction:.1%}", f"{sd_ratio:.2f}")


def benchmark_digits(data_directory):
    """Report the class balance of MNIST samples, and write gan_digits.png."""
    x, y, *_ = load_mnist(data_directory)
    gan, seconds = time_call(ppgen.GAN().fit, x, seed=0, progress=False)
    frequencies = train_digit_classifier(x, y)(gan.sample(10_000, seed=0)).bincount(minlength=10) / 10_000
    print_header("training: s", "rarest digit", "most frequent")
    print_row(f"{seconds:.0f}", f"{frequencies.min():.1%}", f"{frequencies.max():.1%}")
    print(gan.diagnose())
    gan.plot().savefig("gan_digits.png")


def run_torch_gan_loop(gan, x, batch_size, steps):
    """Run alternating updates with a moving average of the generator, on copies of the GAN's networks."""
    generator, discriminator, average = map(copy.deepcopy, (gan.generator, gan.discriminator, gan.generator))
    optimizers = [
        torch.optim.Adam(n.parameters(), 1e-3, (0.0, 0.99), fused=True) for n in (discriminator, generator)
    ]
    for _ in range(steps):
        real = x[torch.randint(len(x), (batch_size,), device=x.device)]
        fake = generator(torch.randn(batch_size, gan.latent, device=x.device))
        inputs = torch.cat([real, fake.detach()]).requires_grad_()
        logits = discriminator(inputs)
        (input_gradients,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
        real_logits, fake_logits = logits.chunk(2)
        optimizers[0].zero_grad()
        penalty = gan.penalty * input_gradients.square().sum(1).mean()
        (softplus(fake_logits - real_logits).mean() + penalty).backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        generator_loss = softplus(real_logits.detach() - discriminator(fake)).mean()
        generator_loss.backward(inputs=list(generator.parameters()))
        optimizers[1].step()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(generator.parameters()), 1e-3)
    return float(fake.detach().sum())


def benchmark_steps(data_directory):
    """Compare the time per step with `run_torch_gan_loop`."""
    x = sample_mixture("grid", 0, row_count=10_000)
    print_header("units, batch", "ppgen: µs a step", "plain PyTorch")
    for hidden_width, batch_size in ((64, 64), (128, 256)):
        gan = ppgen.GAN(hidden=(hidden_width, hidden_width), components=1)
        options = {"batch_size": batch_size, "validation": None, "compile": True, "progress": False}
        ppgen_seconds = measure_step_seconds(
            lambda n, gan=gan, options=options: gan.fit(x, steps=n, **options), 4000
        )
        torch_seconds = measure_step_seconds(
            lambda n, gan=gan, size=batch_size: run_torch_gan_loop(gan, x, size, n), 1000
        )
        print_row(
            f"{hidden_width}, {batch_size}",
            f"{1e6 * ppgen_seconds:.0f}",
            f"{1e6 * torch_seconds:.0f} ({torch_seconds / ppgen_seconds:.1f}x)",
        )


def measure_compare():
    """Return the seconds of `ppgen.compare` and the process's peak megabytes."""
    x = torch.randn(100_000, 10).cumsum(1)
    families = {"vae": ppgen.VAE(), "flow": ppgen.Flow(), "gan": ppgen.GAN()}
    for family in families.values():
        family.fit(x[:5000], steps=100, progress=False)
    return time_call(ppgen.compare, families, x)[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def benchmark_compare(data_directory):
    """Report `measure_compare` from a new process."""
    seconds, megabytes = run_in_subprocess("benchmarks.gans", "measure_compare")[0]
    print_header("compare, three families, 100,000 rows: s", "peak MB")
    print_row(f"{seconds:.1f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    run_benchmarks(
        __doc__, benchmark_modes, benchmark_losses, benchmark_digits, benchmark_steps, benchmark_compare
    )
