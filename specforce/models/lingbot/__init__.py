"""LingBot-World: Wan, with an image as further input channels and a camera that steers every block."""
