"""Make an audio bank for accuracy.py: 30 words, each said 45 ways by espeak-ng and put in noise,
through the encoder of whisper-tiny. Usage: speech_bank.py OUT.npz
"""

import io
import subprocess
import sys
import warnings

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import WhisperFeatureExtractor, WhisperModel

import fastproto as fp

MODEL, RATE, FRAMES = "openai/whisper-tiny", 16_000, 50  # one second
WORDS = """yes no up down left right on off stop go zero one two three four five six seven eight
    nine bed bird cat dog happy house tree wow follow learn"""
ACCENTS = "en-us en-gb en-gb-scotland en-029 en-gb-x-rp de es"
VOICES = "m1 m2 m3 m4 m5 m6 m7 f1 f2 f3 f4 f5 croak klatt klatt2 klatt3 whisper Andy Annie Denis"


def say(word: str, random: np.random.Generator) -> np.ndarray:
    voice = "+".join(random.choice(choices.split()) for choices in (ACCENTS, VOICES))
    speed, pitch = (str(random.integers(*bounds)) for bounds in ((120, 220), (30, 70)))
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", speed, "-p", pitch, word]
    rate, samples = wavfile.read(io.BytesIO(subprocess.check_output(command)))
    speech, start = resample_poly(samples / 2**15, RATE, rate)[:14_000], random.integers(2000)
    clip = random.normal(0, speech.std() * 10 ** random.uniform(-1.7, -0.6), RATE)
    clip[start : start + len(speech)] += speech
    return np.float32(clip * random.uniform(0.3, 1))


def main() -> None:
    warnings.simplefilter("ignore", wavfile.WavFileWarning)  # a streamed file has no true length
    labels, random = np.repeat(WORDS.split(), 45), np.random.default_rng(1)
    spectra = WhisperFeatureExtractor.from_pretrained(MODEL)(
        [say(word, random) for word in labels], sampling_rate=RATE, max_length=RATE,
        return_tensors="pt",
    ).input_features  # fmt: skip
    encoder = WhisperModel.from_pretrained(MODEL).encoder.eval().requires_grad_(False)
    # Whisper pads every clip to 30 seconds, which would be nearly all silence.
    encoder.config.max_source_positions = FRAMES
    positions = encoder.embed_positions.weight[:FRAMES]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    features = torch.cat([encoder(part).last_hidden_state.mean(1) for part in spectra.split(50)])
    fp.FeatureBank(features, labels).save(sys.argv[1])


if __name__ == "__main__":
    main()
