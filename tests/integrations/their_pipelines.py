"""Loops like those of Self-Forcing, LongLive and Causal-Forcing. Latents are [B, F, C, H, W]."""

from types import SimpleNamespace

import torch
from their_network import Attention, Endless, Generator, Network, SelfForcingNetwork, new_caches


def warped(levels):
    u = torch.tensor(levels, dtype=torch.float64) / 1000
    return 1000 * 5 * u / (1 + 4 * u)


class Pipeline:
    """A pipeline whose `inference` noises each draft again, and ends each chunk with a clean pass."""

    global_sink = True
    first_chunk_timesteps = None

    def __init__(self, model, prompts, chunk=3, sink=0, size=-1, relative=False, levels=(1000, 750, 500, 250)):
        network = Network if sink else SelfForcingNetwork
        self.generator = Generator(model, sink, size, Endless if relative else Attention, network=network)
        self.generator.model.num_frame_per_block = chunk
        self.prompts = prompts
        self.denoising_step_list = warped(levels)
        self.num_frame_per_block = chunk
        self.local_attn_size = size
        self.args = SimpleNamespace(context_noise=0, model_kwargs=SimpleNamespace(use_infinite_attention=relative))

    def inference(self, noise, text_prompts, initial_latent=None, switches=None):
        """switches: the later prompts, by their first frame."""
        batch, frames, _, height, width = noise.shape
        chunk = self.num_frame_per_block
        self.frame_tokens = height * width // 4
        video = noise[:, :0] if initial_latent is None else initial_latent
        self.room = video.shape[1] + frames if self.local_attn_size == -1 else self.local_attn_size
        self.caches = new_caches(self.generator, batch, self.room, self.frame_tokens)
        self.texts = text_prompts
        lead = video.shape[1] % chunk
        if lead:
            self.call(video[:, :lead], 0, 0)
        for start in range(lead, video.shape[1], chunk):
            self.call(video[:, start : start + chunk], 0, start)

        for x in noise.split(chunk, 1):
            start = video.shape[1]
            if start in (switches or {}):
                self.switch(switches[start], video)
            video = torch.cat([video, self.denoise(x, start)], 1)
            self.call(video[:, start:], self.args.context_noise, start)
        return video

    def denoise(self, x, start):
        timesteps = self.denoising_step_list
        if start == 0 and self.first_chunk_timesteps is not None:
            timesteps = self.first_chunk_timesteps
        draft = self.call(x, timesteps[0], start)
        for timestep in timesteps[1:]:
            noise = torch.randn_like(draft.flatten(0, 1)).view(draft.shape)
            draft = self.call(torch.lerp(draft, noise, float(timestep) / 1000), timestep, start)
        return draft

    def switch(self, texts, video):
        self.texts = texts
        for text in self.caches["crossattn_cache"]:
            text["is_init"] = False
        if not self.global_sink:
            for cache in self.caches["kv_cache"]:
                cache["k"].zero_()
                cache["v"].zero_()
        window = video[:, -self.room :]
        start = video.shape[1] - window.shape[1]
        self.call(window, self.args.context_noise, start, sink_recache_after_switch=not self.global_sink)

    def call(self, x, timestep, start, **others):
        prompt = {"prompt_embeds": torch.stack([self.prompts[text] for text in self.texts])}
        timesteps = torch.full(x.shape[:2], float(timestep), dtype=torch.float64)
        return self.generator(x, prompt, timesteps, current_start=start * self.frame_tokens, **self.caches, **others)[1]
