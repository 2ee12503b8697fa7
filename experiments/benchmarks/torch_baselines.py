"""Plain PyTorch versions of the step, Monte Carlo error and simulation; and Flash-KMeans."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_tensor(array) -> torch.Tensor:
    """A float32 NumPy or JAX array on the device, with no copy if it is there already."""
    return torch.from_dlpack(array).to(DEVICE)


def run_step(
    x: torch.Tensor, centers: torch.Tensor, n_kept: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """One step of trimmed k-means, over any leading axes: the new centres, and the inertia."""
    shifted, labels = ((centers**2).sum(-1).unsqueeze(-2) - 2 * x @ centers.mT).min(-1)
    costs = shifted + (x**2).sum(-1)
    kept = costs <= costs.sort(-1).values[..., n_kept - 1 : n_kept]
    members = labels.unsqueeze(-1) == torch.arange(centers.shape[-2], device=DEVICE)
    members = (members & kept.unsqueeze(-1)).to(x.dtype).mT
    return members @ x / members.sum(-1, keepdim=True).clamp(min=1), (costs * kept).sum(-1)


def run_steps(x: torch.Tensor, centers: torch.Tensor, n_kept: int, n_steps: int) -> int:
    for _ in range(n_steps):
        centers, _ = run_step(x, centers, n_kept)
    centers.cpu()  # Waits for the device.
    return n_steps


def run_flash_steps(x, k: int, n_steps: int) -> torch.Tensor:
    """The centres after Lloyd's steps from the first `k` rows, with no trimming."""
    from flash_kmeans import batch_kmeans_Euclid

    rows = to_tensor(x)[None]
    return batch_kmeans_Euclid(rows, k, n_steps, init_centroids=rows[:, :k].clone())[1].cpu()


def fit_flash(x, k: int, n_starts: int) -> float:
    """The minimum inertia of several starts, each with the defaults of the `FlashKMeans` class."""
    from flash_kmeans import batch_kmeans_Euclid

    torch.manual_seed(0)
    rows = to_tensor(x)
    fits = (batch_kmeans_Euclid(rows[None], k, max_iters=25, tol=1e-8) for _ in range(n_starts))
    return min(
        ((rows - centers[0][labels[0].long()]) ** 2).sum().item() for labels, centers, _ in fits
    )


def estimate_monte_carlo_errors(mu: torch.Tensor, n: int, n_draws: int):
    """The Monte Carlo error for each row of `mu`, with Lambda = Sigma = I and draws shared."""
    e0, e1 = torch.randn(2, n_draws, mu.shape[1], device=DEVICE) / n**0.5
    difference, middle, squared = e1 - e0, e1 + e0, (mu**2).sum(1, keepdim=True)
    along = squared + mu @ difference.T
    length = (squared + 2 * mu @ difference.T + (difference**2).sum(1)).sqrt()
    g = -(along + mu @ middle.T + (difference * middle).sum(1)) / 2
    errors = torch.special.ndtr(g / length) + torch.special.ndtr(-(g + along) / length)
    return (errors.mean(1) / 2).cpu().numpy()


def simulate_mean_error(
    means: torch.Tensor, n: int, n_kept: int, n_replicates: int, n_starts: int
) -> float:
    """The mean error of trimmed 2-means, with ten steps from each start."""
    classes = torch.randint(2, (n_replicates, 1, n), device=DEVICE)
    x = means[classes] + torch.randn(n_replicates, 1, n, means.shape[1], device=DEVICE)
    centers = x[:, 0, : 2 * n_starts].reshape(n_replicates, n_starts, 2, -1)
    for _ in range(10):
        centers, inertia = run_step(x, centers, n_kept)
    best = centers[torch.arange(n_replicates), inertia.argmin(1)]
    normal = torch.nn.functional.normalize(best[:, 1] - best[:, 0], dim=1)
    z = ((means - best.mean(1, keepdim=True)) * normal[:, None]).sum(-1)
    error = (torch.special.ndtr(z[:, 0]) + torch.special.ndtr(-z[:, 1])) / 2
    return torch.minimum(error, 1 - error).mean().item()
