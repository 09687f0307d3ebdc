"""Every parameter of every torch distribution follows the batch's rows."""

import inspect

import pytest
import torch
import torch.distributions as D

from tdict import NestedBatch

ROWS = [3, 1, 1]


def triangle(p):
    return torch.diag_embed(p)


def mixture(logits, loc):
    return D.MixtureSameFamily(D.Categorical(logits=logits), D.Normal(loc, 1.0))


# Each takes a parameter of shape (rows, 4) between 1 and 2. The others take one for each argument.
MAKERS = {
    D.Bernoulli: lambda p: D.Bernoulli(p / 3),
    D.Binomial: lambda p: D.Binomial((p * 5).round(), logits=p),
    D.Categorical: lambda p: D.Categorical(p),
    D.ContinuousBernoulli: lambda p: D.ContinuousBernoulli(p / 3, lims=(0.4, 0.6)),
    D.Geometric: lambda p: D.Geometric(logits=p),
    D.Independent: lambda p: D.Independent(D.RelaxedBernoulli(p[:, :1], logits=p), 1),
    D.LKJCholesky: lambda p: D.LKJCholesky(3, p),
    D.LowRankMultivariateNormal: lambda p: D.LowRankMultivariateNormal(p, torch.ones(4, 1), p),
    D.MixtureSameFamily: lambda p: mixture(p, p),
    D.Multinomial: lambda p: D.Multinomial(4, p),
    D.MultivariateNormal: lambda p: D.MultivariateNormal(torch.ones(4), triangle(p)),
    D.NegativeBinomial: lambda p: D.NegativeBinomial(p, p / 3),
    D.OneHotCategorical: lambda p: D.OneHotCategorical(p),
    D.OneHotCategoricalStraightThrough: lambda p: D.OneHotCategoricalStraightThrough(p),
    D.RelaxedBernoulli: lambda p: D.RelaxedBernoulli(p[:, 0], logits=p[:, 1]),
    D.RelaxedOneHotCategorical: lambda p: D.RelaxedOneHotCategorical(p[:, :1], logits=p),
    D.Uniform: lambda p: D.Uniform(-p, p),
    D.Wishart: lambda p: D.Wishart(p[:, 0] + 9, precision_matrix=triangle(p)),
}
CLASSES = [
    cls
    for cls in map(vars(D).get, D.__all__)
    if isinstance(cls, type)
    and issubclass(cls, D.Distribution)
    and cls not in (D.Distribution, D.ExponentialFamily, D.TransformedDistribution)
]
SHARED = torch.tensor([0.5, 1.0, 1.5, 2.0])  # as long as the batch, but not its rows


def assert_follows_rows(make, sampled=None):
    parameters = 1 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    batch = NestedBatch(id=torch.arange(4), d=make(parameters))
    expected = make(parameters[ROWS])
    point = (sampled or make)(parameters[ROWS]).sample()
    for result in (batch[ROWS], NestedBatch.stack([batch[row] for row in ROWS])):
        torch.testing.assert_close(result["d"].log_prob(point), expected.log_prob(point))


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_distribution(cls):
    count = len(inspect.signature(cls).parameters) - 1  # the last is validate_args
    assert_follows_rows(MAKERS.get(cls, lambda p: cls(*[p + i for i in range(count)])))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: D.RelaxedBernoulli(p, logits=p),
        lambda p: D.RelaxedBernoulli(SHARED, logits=p),
        lambda p: D.RelaxedBernoulli(SHARED[None], logits=p),
        lambda p: D.RelaxedBernoulli(torch.tensor([0.5]), logits=p[:, 0]),
    ],
)
def test_parameters_that_broadcast(make):
    assert_follows_rows(make)


@pytest.mark.parametrize("logits", [SHARED, SHARED[None], triangle(SHARED)])
def test_weights_that_all_rows_share(logits):
    # torch can score such a mixture, but cannot sample from it.
    assert_follows_rows(lambda p: mixture(logits, triangle(p)), lambda p: D.Normal(p, 1.0))


def test_weights_per_row_over_shared_components():
    logits = torch.arange(12.0).reshape(3, 4).sin()
    taken = NestedBatch(id=torch.arange(3), d=mixture(logits, SHARED))[[2, 0]]["d"]
    torch.testing.assert_close(taken.mean, mixture(logits[[2, 0]], SHARED).mean)


def test_a_temperature_along_the_second_batch_dimension():
    batch = NestedBatch(d=D.RelaxedBernoulli(SHARED, logits=torch.zeros(2, 4)), batch_size=(2, 4))
    assert batch[1, [3, 0]]["d"].temperature.tolist() == [2, 0.5]


def test_a_temperature_with_more_rows_than_the_logits_raises():
    with pytest.raises(TypeError, match=r"'d'.*cannot follow"):
        NestedBatch(id=torch.arange(4), d=D.RelaxedBernoulli(SHARED, logits=torch.tensor(0.0)))
