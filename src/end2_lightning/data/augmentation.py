"""Image augmentation for training, and the image corruptions that `evaluation.shift` applies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.config import AugmentationConfig
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.seeds import create_generator

# The columns of the augmentation parameters [N, E]. ZOOM exists only with `augmentation.zoom` above 1.
FLIP = 0
VERTICAL_SHIFT = 1
HORIZONTAL_SHIFT = 2
ANGLE = 3
ZOOM = 4
# With `augmentation.cutout`, two more columns come first: the square's center, as fractions of the height and width.
CUTOUT_COLUMN_COUNT = 2

# The size of each corruption per unit of strength.
NOISE_STD_STEP = 0.03
BLUR_STD_STEP = 0.008  # as a fraction of the shorter image side
CONTRAST_STEP = 0.17
ROTATION_DEGREES_STEP = 9

# The blur kernel is truncated at this many standard deviations.
BLUR_RADIUS_STDS = 3


@dataclass(frozen=True)
class ImageAugmentation:
    """Flips, shifts, rotates, zooms and masks images. A view is a tensor of parameters [N, E], a row per image.

    Attributes:
        config: The `augmentation` section of the configuration.
        view_count: The number of views of each image for which teacher outputs are computed.
    """

    config: AugmentationConfig
    view_count: int

    def draw_params(self, row_count: int, view_index: int, seed: int) -> Tensor:
        """Return the parameters [row_count, E] of view `view_index`, which depend only on that index and `seed`."""
        config = self.config
        view_generator = create_generator(seed, "view", view_index)
        # The columns are for the vertical shift, the horizontal shift and the angle.
        uniforms = torch.rand(row_count, 3, generator=view_generator, dtype=torch.float64)

        # Alternating an image's flip from view to view trains better than drawing it independently.
        flip_generator = create_generator(seed, "flip")
        flip_phases = torch.randint(2, (row_count, 1), generator=flip_generator)
        flips = (flip_phases + view_index) % 2 * config.flip

        shift_count = 2 * config.shift + 1
        shifts = (uniforms[:, :2] * shift_count).floor() - config.shift
        degrees = (2 * uniforms[:, 2:] - 1) * config.rotation
        columns = [flips, shifts, torch.deg2rad(degrees)]

        if config.zoom > 1:
            zoom_generator = create_generator(seed, "zoom", view_index)
            exponents = torch.rand(row_count, 1, generator=zoom_generator)
            # Squaring keeps most views close to the uncropped image, which is what inference sees.
            columns.append(config.zoom ** exponents.double().square())
        if config.cutout:
            cutout_generator = create_generator(seed, "cutout", view_index)
            centers = torch.rand(row_count, CUTOUT_COLUMN_COUNT, generator=cutout_generator)
            columns.insert(0, centers.double())
        return torch.cat(columns, 1)

    @property
    def _cutout_column_count(self) -> int:
        return CUTOUT_COLUMN_COUNT if self.config.cutout else 0

    def upload_params(self, augmentation_params: Tensor, device: torch.device) -> Tensor:
        """Move `augmentation_params` [..., E] to `device`, without the angle column if nothing rotates or zooms.

        The angles are tested here because testing them on a GPU would synchronize it.
        """
        offset = self._cutout_column_count
        has_zoom = augmentation_params.shape[-1] > offset + ZOOM
        if not has_zoom and not augmentation_params[..., offset + ANGLE].any():
            augmentation_params = augmentation_params[..., : offset + ANGLE]
        return move_to_device(augmentation_params, device)

    def apply_params(self, raw: Tensor, augmentation_params: Tensor) -> Tensor:
        """Augment the images `raw` [B, H, W, C] by `augmentation_params` [B, E], the result of `upload_params`."""
        images = move_to_device(raw, augmentation_params.device)
        offset = self._cutout_column_count
        images = _transform_geometry(images, augmentation_params[:, offset:])
        if self.config.cutout:
            images = _mask_squares(images, augmentation_params[:, :offset], self.config.cutout)
        return images


def _transform_geometry(images: Tensor, augmentation_params: Tensor) -> Tensor:
    """Flip, shift, rotate and zoom `images` [B, H, W, C] by the columns that `augmentation_params` has."""
    images = _shift_and_flip(images, augmentation_params)
    param_count = augmentation_params.shape[1]
    if param_count <= ANGLE:
        return images
    angles = augmentation_params[:, ANGLE]
    if param_count <= ZOOM:
        return rotate_images(images, angles)
    zooms = augmentation_params[:, ZOOM].float()
    return rotate_images(images, angles, zooms)


def _mask_squares(images: Tensor, centers: Tensor, side: int) -> Tensor:
    """Fill a square of `side` pixels in each of `images` [B, H, W, C] with its mean color.

    `centers` [B, 2] are fractions of the height and the width. A square may extend past the border.
    """
    height, width = images.shape[1:3]
    y = torch.arange(height, device=images.device) + 0.5
    x = torch.arange(width, device=images.device) + 0.5
    is_masked_line = (y - height * centers[:, :1]).abs() < side / 2  # [B, H]
    is_masked_column = (x - width * centers[:, 1:]).abs() < side / 2  # [B, W]
    is_masked = is_masked_line[:, :, None, None] & is_masked_column[:, None, :, None]
    images = images.float()
    return torch.where(is_masked, images.mean((1, 2), keepdim=True), images)


def _shift_and_flip(images: Tensor, augmentation_params: Tensor) -> Tensor:
    """Shift `images` [B, H, W, C] with reflection padding and flip them horizontally, in a single gather."""
    image_count, height, width = images.shape[:3]
    device = augmentation_params.device
    vertical_shifts = augmentation_params[:, VERTICAL_SHIFT, None].long()
    horizontal_shifts = augmentation_params[:, HORIZONTAL_SHIFT, None].long()
    is_flipped = augmentation_params[:, FLIP, None] > 0

    y = torch.arange(height, device=device) + vertical_shifts
    y = _reflect_coordinates(y, height)  # [B, H]
    x = torch.arange(width, device=device) + horizontal_shifts
    x = _reflect_coordinates(x, width)  # [B, W]
    x = torch.where(is_flipped, width - 1 - x, x)

    image_indices = torch.arange(image_count, device=device)
    line_indices = image_indices[:, None, None] * height + y[:, :, None]
    pixel_indices = line_indices * width + x[:, None, :]  # [B, H, W]
    pixels = images.flatten(0, 2).index_select(0, pixel_indices.flatten())
    return pixels.unflatten(0, pixel_indices.shape)


def _reflect_coordinates(coordinates: Tensor, size: int) -> Tensor:
    """Reflect `coordinates` into the range from 0 to `size` - 1."""
    last_index = size - 1
    distances_to_end = (last_index - coordinates.abs()).abs()
    return (last_index - distances_to_end).clamp(min=0)


def rotate_images(images: Tensor, angles: Tensor, zooms: Tensor | float = 1.0) -> Tensor:
    """Rotate and enlarge images about their centers.

    Args:
        images: [B, H, W, C].
        angles: [B], in radians.
        zooms: [B], or one magnification for all images.

    Returns:
        Float32 images [B, H, W, C].
    """
    cos = angles.float().cos() / zooms
    sin = angles.float().sin() / zooms
    zero = 0 * cos
    aspect_ratio = images.shape[1] / images.shape[2]
    entries = [cos, -sin * aspect_ratio, zero, sin / aspect_ratio, cos, zero]
    matrices = torch.stack(entries, 1).view(-1, 2, 3)
    channels_first = images.movedim(-1, 1).float()
    with torch.autocast(images.device.type, enabled=False):
        grid = functional.affine_grid(matrices, list(channels_first.shape), align_corners=False)
        rotated = functional.grid_sample(
            channels_first, grid, padding_mode="border", align_corners=False
        )
    return rotated.movedim(1, -1).contiguous()


def add_pixel_noise(images: Tensor, strength: int) -> Tensor:
    """Add Gaussian noise to `images`, with a standard deviation proportional to `strength`."""
    noise = torch.randn(images.shape, generator=create_generator(0, "noise"))
    return images + NOISE_STD_STEP * strength * noise


def blur_images(images: Tensor, strength: int) -> Tensor:
    """Convolve `images` [N, H, W, C] with a separable Gaussian kernel whose width grows with `strength`."""
    channel_count = images.shape[-1]
    shorter_side = min(images.shape[1:3])
    std = BLUR_STD_STEP * (1 + strength) * shorter_side
    radius = math.ceil(BLUR_RADIUS_STDS * std)
    offsets = torch.arange(-radius, radius + 1)
    log_weights = -0.5 * (offsets / std) ** 2
    kernel = log_weights.softmax(0).expand(channel_count, 1, 1, -1)

    blurred = functional.pad(images.movedim(-1, 1), [radius] * 4, mode="replicate")
    blurred = functional.conv2d(blurred, kernel, groups=channel_count)
    blurred = functional.conv2d(blurred, kernel.transpose(2, 3), groups=channel_count)
    return blurred.movedim(1, -1)


def reduce_contrast(images: Tensor, strength: int) -> Tensor:
    """Interpolate each of `images` [N, H, W, C] towards its mean color, in proportion to `strength`."""
    mean_colors = images.mean((1, 2), keepdim=True)
    return images.lerp(mean_colors, CONTRAST_STEP * strength)


def rotate_alternately(images: Tensor, strength: int) -> Tensor:
    """Rotate `images` [N, H, W, C] in alternating directions, by an angle proportional to `strength`."""
    angle = math.radians(ROTATION_DEGREES_STEP * strength)
    signs = (-1.0) ** torch.arange(len(images))
    return rotate_images(images, angle * signs)


# Each takes images [N, H, W, C] in [0, 1], and a strength from 1 to 5. The keys are stored in shift.csv.
CORRUPTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "noise": add_pixel_noise,
    "blur": blur_images,
    "contrast": reduce_contrast,
    "rotation": rotate_alternately,
}


def corrupt_images(name: str, images: Tensor, strength: int) -> Tensor:
    """Apply a corruption to raw images.

    Args:
        name: A key of `CORRUPTIONS`.
        images: [N, H, W, C], of any dtype and range.
        strength: From 0, which changes nothing, to 5.

    Returns:
        Images of the same shape, dtype and range.
    """
    if strength == 0:
        return images
    minimum = images.min().item()
    value_range = images.max().item() - minimum
    divisor = value_range if value_range else 1
    normalized = (images.float() - minimum) / divisor
    corrupted = CORRUPTIONS[name](normalized, strength).clamp(0, 1)
    corrupted = minimum + value_range * corrupted
    if not images.is_floating_point():
        corrupted = corrupted.round()
    return corrupted.to(images.dtype).contiguous()
