"""A Gaussian mixture, whose density, score and best denoiser have closed forms."""

import torch
from torch.distributions import MultivariateNormal

from backdrift.gaussian import Schedule


class Mixture:
    """Three correlated components in the plane. A component's index is its label."""

    weights = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    means = torch.tensor([[-1.0, -0.8], [1.0, -0.5], [0.6, 1.4]], dtype=torch.float64)
    covariances = torch.tensor(
        [[[0.06, 0.03], [0.03, 0.04]], [[0.09, 0.0], [0.0, 0.03]], [[0.04, -0.02], [-0.02, 0.05]]],
        dtype=torch.float64,
    )

    def draw(self, count, seed=0):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.multinomial(self.weights, count, replacement=True, generator=generator)
        noise = torch.randn(count, 2, 1, dtype=torch.float64, generator=generator)
        return (
            self.means[labels] + (torch.linalg.cholesky(self.covariances)[labels] @ noise)[..., 0]
        )

    def evaluate_components(self, x, log_snr):
        """Return log(weight × density) and C⁻¹(x - a m) for each noised component."""
        signal = torch.sigmoid(log_snr.double())[:, None, None]
        variances, axes = torch.linalg.eigh(self.covariances)
        variances = signal * variances + torch.sigmoid(-log_snr.double())[:, None, None]
        offset = torch.einsum(
            "nci,cij->ncj", x.double()[:, None] - signal.sqrt() * self.means, axes
        )
        log_density = -(offset**2 / variances + (2 * torch.pi * variances).log()).sum(2) / 2
        return self.weights.log() + log_density, torch.einsum(
            "ncj,cij->nci", offset / variances, axes
        )

    def log_density(self, x):
        components = MultivariateNormal(self.means, self.covariances)
        return (self.weights.log() + components.log_prob(x[:, None])).logsumexp(1)

    def classifier(self, x, log_snr, labels):
        return (
            self.evaluate_components(x, log_snr)[0].log_softmax(1).gather(1, labels[:, None])[:, 0]
        )

    def network(self, predict="v", schedule: Schedule | None = None):
        """Return the best possible network for a target, from the textbook formulas."""

        def ideal(x, log_snr, labels):
            log_joint, precision_offsets = self.evaluate_components(x, log_snr)
            if labels is not None:
                other = (labels[:, None] >= 0) & (labels[:, None] != torch.arange(3))
                log_joint = log_joint.masked_fill(other, -torch.inf)
            posterior = log_joint.softmax(1)[..., None]
            t = log_snr.double()[:, None]
            a = torch.sigmoid(t).sqrt()
            b = torch.sigmoid(-t).sqrt()
            score = -(posterior * precision_offsets).sum(1)
            shifts = torch.einsum("cij,ncj->nci", self.covariances, precision_offsets)
            x0 = (posterior * (self.means + a[..., None] * shifts)).sum(1)
            if predict == "mean":
                alpha = a**2 / torch.sigmoid(schedule.compute_previous_time(t))
                return (x + (1 - alpha) * score) / alpha.sqrt()
            eps = -b * score
            return {"x0": x0, "eps": eps, "score": score, "v": a * eps - b * x0}[predict]

        return ideal

    def assert_recovered(self, samples, spread_tolerance=0.08):
        samples = samples.double()
        nearest = self.evaluate_components(samples, torch.full((len(samples),), 30.0))[0].argmax(1)
        for index in range(3):
            members = samples[nearest == index]
            assert abs(len(members) / len(samples) - self.weights[index]) < 0.03
            assert (members.mean(0) - self.means[index]).abs().max() < 0.035
            spreads = members.std(0) / self.covariances[index].diag().sqrt()
            assert (spreads - 1).abs().max() < spread_tolerance
