import gzip
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from cfci_core.cases import foreground
from cfci_core.cases.scan import Scan
from cfci_core.errors import CfciError
from cfci_core.geometry import Grid, Volume, compute_bounding_box, crop_or_pad, resample
from cfci_core.io import nifti
from cfci_core.io.images import ImageFile
from cfci_core.transforms import build_rigid_transform
from tests.builders import make_random_block, save_nifti

AXIS_CODES = ["".join(codes) for axes in permutations(("RL", "AP", "SI")) for codes in product(*axes)]
AFFINE = np.array([[0.5, 0, 0, -3], [0, 1, 0, 7], [0, 0, 3, 20], [0, 0, 0, 1]])


@pytest.mark.parametrize("axis_codes", AXIS_CODES)
def test_every_storage_orientation_reads_as_ras_and_round_trips(tmp_path, axis_codes):
    path = save_nifti(tmp_path / "a.nii.gz", make_random_block(), AFFINE, axis_codes)
    image = nifti.read_image(path)
    assert np.array_equal(image.volume.data, make_random_block())
    assert np.allclose(image.volume.grid.affine, AFFINE)
    (tmp_path / "b.nii.gz").write_bytes(nifti.to_bytes(image.volume.data, image.storage))
    original_image, written_image = nib.load(path), nib.load(tmp_path / "b.nii.gz")
    assert np.array_equal(original_image.dataobj, written_image.dataobj)
    assert np.array_equal(original_image.affine, written_image.affine)


def _write_with_slope_and_intercept(path):
    image = nib.Nifti1Image((make_random_block() - 10) * 2, AFFINE)
    image.header.set_slope_inter(0.5, 10)
    image.to_filename(path)


def _write_in_metres(path):
    image = nib.Nifti1Image(make_random_block(), np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(path)


def _write_big_endian(path):
    header = nib.Nifti1Header(endianness=">")
    nib.Nifti1Image(make_random_block().astype(">f4"), AFFINE, header).to_filename(path)


NIFTI_VARIANT_WRITERS = {
    "trailing 1": lambda path: save_nifti(path, make_random_block()[..., None], AFFINE),
    "nifti2": lambda path: save_nifti(path, make_random_block(), AFFINE, image_class=nib.Nifti2Image),
    "unsigned": lambda path: save_nifti(path, make_random_block().astype("u2"), AFFINE),
    "double": lambda path: save_nifti(path, make_random_block().astype("f8"), AFFINE),
    "unpacked by a browser": lambda path: save_nifti(
        path.with_name("x.nii"), make_random_block(), AFFINE
    ).rename(path),
    "slope": _write_with_slope_and_intercept,
    "metres": _write_in_metres,
    "big-endian": _write_big_endian,
}


@pytest.mark.parametrize("kind", NIFTI_VARIANT_WRITERS)
def test_nifti_variants_read_as_same_volume(tmp_path, kind):
    NIFTI_VARIANT_WRITERS[kind](tmp_path / "a.nii.gz")
    volume = nifti.read_image(tmp_path / "a.nii.gz").volume
    assert np.array_equal(volume.data, make_random_block())
    assert np.allclose(volume.grid.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize("extension", ["nrrd", "mha"])
def test_nrrd_and_mha_preserve_voxels_and_affine(tmp_path, extension):
    sitk.WriteImage(
        sitk.ReadImage(save_nifti(tmp_path / "a.nii", make_random_block(), AFFINE, "PSL")),
        tmp_path / f"a.{extension}",
    )
    volume = ImageFile(tmp_path / f"a.{extension}").read().volume
    assert np.array_equal(volume.data, make_random_block())
    assert np.allclose(volume.grid.affine, AFFINE)


def test_conflicting_qform_and_sform_use_sform_and_are_both_preserved(tmp_path):
    image = nib.Nifti1Image(make_random_block(), AFFINE)
    image.set_qform(np.diag([-0.5, 1, 3, 1]), 1, update_affine=False)
    image.to_filename(tmp_path / "a.nii")
    loaded_image = nifti.read_image(tmp_path / "a.nii")
    assert np.allclose(loaded_image.volume.grid.affine, AFFINE)
    assert "disagree" in loaded_image.notes[0]
    written_header = nib.Nifti1Image.from_bytes(
        nifti.to_bytes(make_random_block(), loaded_image.storage, compress=False)
    ).header
    for getter_name in ("get_qform", "get_sform"):
        (written_affine, written_code), (original_affine, original_code) = (
            getattr(written_header, getter_name)(True),
            getattr(image.header, getter_name)(True),
        )
        assert np.array_equal(written_affine, original_affine)
        assert written_code == original_code


def test_missing_orientation_adds_note(tmp_path):
    nib.Nifti1Image(make_random_block(), None).to_filename(tmp_path / "a.nii")
    assert "left and right are unknown" in nifti.read_image(tmp_path / "a.nii").notes[0]


def _set_oversized_dimensions(file_bytes):
    return file_bytes[:42] + np.int16([2000, 2000, 2000]).tobytes() + file_bytes[48:]


@pytest.mark.parametrize(
    ("corrupt_bytes", "expected_message"),
    [
        (lambda file_bytes: b"", "empty"),
        (lambda file_bytes: b"hello" * 200, "not a NIfTI"),
        (lambda file_bytes: file_bytes[:-100], "truncated"),
        (lambda file_bytes: gzip.compress(file_bytes)[:-30], "truncated"),
        (_set_oversized_dimensions, "claims 2000×2000×2000"),
        (
            lambda file_bytes: gzip.compress(
                file_bytes[:42] + np.int16([1024, 1024, 512]).tobytes() + file_bytes[48:]
            ),
            "far more than",
        ),
        (lambda file_bytes: gzip.compress(file_bytes + bytes(2**22)), "longer than its header"),
        (lambda file_bytes: file_bytes[:108] + np.float32("inf").tobytes() + file_bytes[112:], "byte inf"),
    ],
)
def test_invalid_nifti_error_names_file_and_cause(tmp_path, corrupt_bytes, expected_message):
    path = save_nifti(tmp_path / "a.nii", make_random_block())
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(CfciError, match=f"a.nii.*{expected_message}"):
        nifti.read_image(path)


@given(st.floats(0.1, 0.999), st.integers(0, 7))
def test_bit_flip_in_gzip_raises_error_or_leaves_voxels_intact(tmp_path_factory, offset_fraction, bit):
    path = save_nifti(tmp_path_factory.mktemp("x") / "a.nii.gz", make_random_block((30, 30, 30)))
    file_bytes = bytearray(path.read_bytes())
    file_bytes[int(offset_fraction * len(file_bytes))] ^= 1 << bit
    path.write_bytes(file_bytes)
    try:  # the last byte of a deflate stream has unused padding bits
        assert np.array_equal(nifti.read_image(path).volume.data, make_random_block((30, 30, 30)))
    except CfciError as error:
        assert "corrupted" in str(error) or "truncated" in str(error)


@pytest.mark.parametrize("extension", ["nrrd", "mha"])
@pytest.mark.parametrize("compressed", [False, True])
@given(offset_fraction=st.floats(0.3, 0.99), truncate=st.booleans())
def test_corrupted_or_truncated_itk_file_raises_error(
    tmp_path_factory, extension, compressed, offset_fraction, truncate
):
    path = tmp_path_factory.mktemp("x") / f"a.{extension}"
    sitk.WriteImage(sitk.GetImageFromArray(make_random_block((30, 30, 30))), path, compressed)
    file_bytes, offset = path.read_bytes(), int(offset_fraction * path.stat().st_size)
    path.write_bytes(
        file_bytes[:offset]
        if truncate or not compressed
        else file_bytes[:offset] + b"\x55" * 40 + file_bytes[offset + 40 :]
    )
    with pytest.raises(CfciError, match=r"truncated|corrupted"):
        ImageFile(path).read()


@pytest.mark.parametrize(
    ("extension", "original_bytes", "replacement_template"),
    [("nrrd", b"\n\n", b"\ndata file: %s\n\n"), ("mha", b"= LOCAL", b"= %s")],
)
def test_header_referencing_external_data_file_is_rejected(
    tmp_path, extension, original_bytes, replacement_template
):
    (tmp_path / "other.raw").write_bytes(make_random_block().tobytes())
    sitk.WriteImage(sitk.GetImageFromArray(make_random_block()), path := tmp_path / f"a.{extension}")
    path.write_bytes(
        path.read_bytes().replace(original_bytes, replacement_template % bytes(tmp_path / "other.raw"), 1)
    )
    with pytest.raises(CfciError, match="points to another file"):
        ImageFile(path).read()


def test_mha_header_with_excess_dimensions_is_rejected_before_itk(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(make_random_block()), path := tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = 99"))
    with pytest.raises(CfciError, match="not a single 3D volume"):
        ImageFile(path).read()


@given(st.tuples(*[st.floats(0.3, 3)] * 3), st.booleans(), st.sampled_from("CF"))
def test_axis_aligned_resampling_matches_simpleitk(factors, nearest, memory_order):
    volume = Volume(
        np.asarray(make_random_block() + 5, order=memory_order), Grid(make_random_block().shape, AFFINE)
    )
    grid = volume.grid.downsample(factors).pad(1).flip((1,)).crop_or_pad((0.0137, 0.0251, 0.0319), (9, 9, 9))
    skewed_grid = Grid((9, 9, 10**4), grid.affine @ [[1, 0, 2e-6 / factors[0], 0], *np.eye(4)[1:]])
    actual, expected = (
        resample(volume, target_grid, nearest=nearest, fill=3)[:, :, :9]
        for target_grid in (grid, skewed_grid)
    )
    assert np.isclose(actual, expected, atol=0.1).mean() > 0.98


def test_block_mean_voxels_are_located_at_block_centres():
    grid = Grid((6, 8, 9), AFFINE)
    coarse = Volume(grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1))[..., 2], grid).average_pool(
        (2, 4, 3)
    )
    assert coarse.data[2, 1, 2] == pytest.approx(coarse.grid.to_world((2, 1, 2))[2])


def test_time_series_and_constant_volumes_are_rejected(tmp_path):
    with pytest.raises(CfciError, match="time series"):
        nifti.read_image(save_nifti(tmp_path / "a.nii", np.stack([make_random_block()] * 5, -1)))
    with pytest.raises(CfciError, match="constant"):
        Scan.from_image("a", nifti.from_affine(np.full((5, 5, 5), 7, "i2"), np.eye(4)))


def test_nonfinite_voxels_are_treated_as_background():
    data = make_random_block().astype("f4")
    data[5, 5, 5], data[0, 0, :3] = np.inf, np.nan
    scan = Scan.from_image("a", nifti.from_affine(data, np.eye(4)))
    assert scan.notes[0].startswith("4 voxels")
    assert scan.foreground.mask.sum() == np.count_nonzero(make_random_block()) - 1


def test_foreground_excludes_both_padding_and_background_value():
    detected_foreground = foreground.find_foreground(
        np.pad((make_random_block() - 400.5) / np.float32(123.4), 3)
    )
    assert detected_foreground.mask.sum() == np.count_nonzero(make_random_block())
    assert detected_foreground.background == pytest.approx(-400.5 / 123.4)


SPACINGS = st.tuples(*[st.floats(0.4, 4)] * 3)


@given(SPACINGS, SPACINGS, st.tuples(*[st.floats(-25, 25)] * 3))
def test_resampling_preserves_values_at_world_coordinates(source_spacing, target_spacing, degrees):
    source_grid = Grid(
        (30, 30, 30), build_rigid_transform(np.zeros(3), np.ones(3), degrees) @ np.diag([*source_spacing, 1])
    )
    target_grid = Grid(
        (2, 2, 2),
        build_rigid_transform(np.zeros(3), source_grid.to_world((14, 14, 14)))
        @ np.diag([*target_spacing, 1]),
    )

    def build_ramp(grid):
        return grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1)) @ (1, 2, 3)

    if all(source_grid.contains(corner) for corner in target_grid.compute_corners()):
        assert np.allclose(
            resample(Volume(build_ramp(source_grid), source_grid), target_grid),
            build_ramp(target_grid),
            atol=0.5,
        )
    assert source_grid.with_spacing(1).extent == pytest.approx(source_grid.extent, abs=1)


def test_crop_pad_and_flip_are_exact():
    grid = Grid(make_random_block().shape, AFFINE)
    resampled = resample(
        Volume(make_random_block(), grid), grid.crop_or_pad((-1, 3, 0), (20, 5, 10)).flip((0, 1))
    )
    assert np.array_equal(
        resampled[::-1, ::-1], np.pad(make_random_block(), ((1, 7), (0, 0), (0, 0)))[:, 3:8]
    )
    assert compute_bounding_box(make_random_block(), 1) == (slice(1, 11), slice(1, 13), slice(1, 9))
    assert (crop_or_pad(make_random_block(), (-50, 50, 0), (3, 3, 3), 9) == 9).all()
