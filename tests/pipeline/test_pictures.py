"""A picture or a clip is read as a viewer shows it, by every way in."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from specforce.pipeline.media import read_image, read_video

pytestmark = pytest.mark.quick
RED, WHITE = (200, 30, 30), (255, 255, 255)


@pytest.fixture(params=["a path", "an open image", "a clip"])
def read(request, tmp_path):
    def through(image, name="picture.png", **saving):
        image.save(path := tmp_path / name, **saving)
        if request.param == "a clip":
            return read_video(path, None)[0]
        return read_image(path if request.param == "a path" else Image.open(path))[0]

    return through


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_cut_out_lies_on_white(read, mode):
    image = Image.new("RGBA", (4, 2), (0, 0, 0, 255))
    image.putpixel((0, 0), (*RED, 0))  # the background that was removed
    frame = read(image.convert(mode))
    assert frame[0, 0].tolist() == [*WHITE] and not frame[1].any()


@pytest.mark.parametrize("orientation, turns", [(3, 2), (6, -1), (8, 1)])
def test_a_photograph_stands_upright(read, orientation, turns):
    stored = torch.randint(256, (2, 4, 3), dtype=torch.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    assert torch.equal(read(Image.fromarray(stored.numpy()), exif=exif), stored.rot90(turns))


def test_a_colour_profile_is_applied(read):
    """Return sRGB's colour profile, with the colorants of red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    frame = read(Image.new("RGB", (2, 2), RED), icc_profile=swapped)
    assert (frame.int() - torch.tensor(RED[::-1])).abs().max() <= 2


def test_a_picture_of_floats_is_refused():
    with pytest.raises(ValueError, match="8 or 16 bits"):
        read_image(Image.new("F", (2, 2), 0.5))


def write_clip(path, frame, prepare):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as file:
        height, width, _ = frame.shape
        track = file.add_stream("libx264", rate=8, options={"crf": "0"}, width=width, height=height, pix_fmt="yuv444p")
        prepare(track)
        file.mux([*track.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")), *track.encode()])
    return path


@pytest.mark.parametrize(
    "tag, value, name", [("color_trc", 18, "HLG"), ("color_trc", 16, "PQ"), ("color_primaries", 9, "BT.2020")]
)
def test_hdr_is_refused_by_name(tmp_path, tag, value, name):
    black = np.zeros((16, 16, 3), np.uint8)
    clip = write_clip(tmp_path / "clip.mp4", black, lambda track: setattr(track.codec_context, tag, value))
    with pytest.raises(ValueError, match=name):
        read_video(clip, (16, 16))


def test_wide_pixels_become_square(tmp_path):
    black = np.zeros((16, 16, 3), np.uint8)
    clip = write_clip(tmp_path / "a.mp4", black, lambda track: setattr(track.codec_context, "sample_aspect_ratio", 2))
    assert read_video(clip, None).shape == (1, 16, 32, 3)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_clip_is_turned_and_mirrored_as_it_says(tmp_path, degrees, mirrored):
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:8, :8] = 255
    clip = write_clip(tmp_path / "a.mp4", frame, lambda track: track.set_display_rotation(degrees, hflip=mirrored))
    shown = torch.from_numpy(frame).rot90(degrees // 90)
    assert (read_video(clip, None)[0].int() - (shown.flip(1) if mirrored else shown)).abs().max() <= 3


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_a_pointer_of_git_lfs_is_named(tmp_path, name):
    pytest.importorskip("av")
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS"):
        read_video(tmp_path / name, None)
