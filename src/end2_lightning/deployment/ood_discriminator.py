"""The learned factor of the OOD distance: an MLP that discriminates real rows from rows with swapped-in cells.

The prototypes of `ood_distance.py` are means of ten rows, which are too coarse to capture which values co-occur.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.utils.seeds import create_generator
from end2_lightning.utils.stored_names import StoredAs

#: With fewer rows, the discriminator would memorize them.
MIN_ROW_COUNT = 100
#: With more features, training is slow and adds little to the distance.
MAX_FEATURE_COUNT = 512

HIDDEN_WIDTH = 64
BATCH_SIZE = 256
EPOCH_COUNT = 40
MAX_STEPS = 300
LEARNING_RATE = 0.02
ADAM_BETAS = (0.9, 0.99)
SWAP_PROBABILITY = 0.5
#: The standard deviations of the initial weights, times √fan-in, and of the initial hidden biases.
INITIAL_WEIGHT_SCALE = 0.5
INITIAL_BIAS_SCALE = 0.3

#: The output is arbitrary far from the training rows. It is clamped, so that the distance dominates there.
MAX_LOG_ODDS = 8.0


@dataclass(frozen=True)
class SwapDiscriminator:
    """An MLP with two hidden layers, which estimates the odds that a row has swapped cells.

    factor = exp(power · clamp(log odds, −MAX_LOG_ODDS, MAX_LOG_ODDS))

    Each weight has the shape [inputs, outputs], and `power` is a scalar.
    """

    power: Annotated[Tensor, StoredAs("power")]
    first_weight: Annotated[Tensor, StoredAs("first")]
    first_bias: Annotated[Tensor, StoredAs("first_bias")]
    second_weight: Annotated[Tensor, StoredAs("second")]
    second_bias: Annotated[Tensor, StoredAs("second_bias")]
    last_weight: Annotated[Tensor, StoredAs("last")]
    last_bias: Annotated[Tensor, StoredAs("last_bias")]

    def __call__(self, features: Tensor) -> Tensor:
        """Return the factor [N] on the distances of the scaled `features` [N, F]."""
        log_odds = self.compute_log_odds(features).clamp_(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        return log_odds.mul_(self.power).exp_()

    def compute_log_odds(self, features: Tensor) -> Tensor:
        """Return the log odds [N] that each row of the scaled `features` [N, F] has swapped cells."""
        hidden = torch.addmm(self.first_bias, features, self.first_weight).relu_()
        hidden = torch.addmm(self.second_bias, hidden, self.second_weight).relu_()
        return torch.addmm(self.last_bias, hidden, self.last_weight)[:, 0]


# Leaving inference mode also enables gradients, as a user may save a model under `no_grad`.
@torch.inference_mode(False)
def fit_swap_discriminator(
    features: Tensor, feature_to_column: Tensor, power: Tensor
) -> SwapDiscriminator | None:
    """Train a discriminator with Adam and a linearly decaying learning rate.

    Args:
        features: The scaled training rows [N, F].
        feature_to_column: The column index [F] of each feature. The features of a column are swapped together.
        power: The scalar exponent of the odds.

    Returns:
        The discriminator, or None if there is one column, or too few rows, or too many features.
    """
    row_count, feature_count = features.shape
    column_count = int(feature_to_column[-1]) + 1
    if column_count < 2 or row_count < MIN_ROW_COUNT or feature_count > MAX_FEATURE_COUNT:
        return None

    generator = create_generator(0, "guard network")
    parameters = _initialize_parameters(features, generator)
    discriminator = SwapDiscriminator(power, *parameters)
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, betas=ADAM_BETAS, fused=True)
    step_count = min(math.ceil(EPOCH_COUNT * row_count / BATCH_SIZE), MAX_STEPS)
    is_swapped = torch.arange(2 * BATCH_SIZE) >= BATCH_SIZE

    for step in range(step_count):
        row_indices = torch.randint(row_count, (2 * BATCH_SIZE,), generator=generator)
        real_rows, donor_rows = features.index_select(0, row_indices).split(BATCH_SIZE)
        column_mask = features.new_empty(BATCH_SIZE, column_count)
        column_mask.bernoulli_(SWAP_PROBABILITY, generator=generator)
        swapped_rows = real_rows.lerp(donor_rows, column_mask.index_select(1, feature_to_column))

        log_odds = discriminator.compute_log_odds(torch.cat([real_rows, swapped_rows]))
        loss = functional.binary_cross_entropy_with_logits(log_odds, is_swapped.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        optimizer.step()

    trained_parameters = [parameter.detach() for parameter in parameters]
    return SwapDiscriminator(power, *trained_parameters)


def _initialize_parameters(features: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return the weight and the bias of each layer of a discriminator for `features` [N, F], in order."""
    layer_shapes = [
        (features.shape[1], HIDDEN_WIDTH),
        (HIDDEN_WIDTH, HIDDEN_WIDTH),
        (HIDDEN_WIDTH, 1),
    ]
    parameters = []
    for input_size, output_size in layer_shapes:
        weight = features.new_empty(input_size, output_size)
        weight.normal_(0, INITIAL_WEIGHT_SCALE / math.sqrt(input_size), generator=generator)
        bias_scale = INITIAL_BIAS_SCALE if output_size > 1 else 0.0
        bias = features.new_empty(output_size)
        bias.normal_(0, bias_scale, generator=generator)
        parameters += [weight.requires_grad_(), bias.requires_grad_()]
    return parameters
