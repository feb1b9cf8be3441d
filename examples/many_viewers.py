"""Viewers who come and go, served by one engine: python examples/many_viewers.py"""

import specforce

ARRIVALS = {0: "a red ball at noon", 1: "a white box at noon", 3: "a red box at noon"}  # by step


def main() -> None:
    pipe = specforce.Pipeline.from_pretrained("demo")
    with pipe.engine(max_streams=2) as engine:
        viewers = []
        for step in range(5):
            if step == 2:
                engine.switch(viewers[1], "a white ball at noon")
            if step == 3:
                engine.remove(viewers[0])  # make room for the third viewer
            if step in ARRIVALS:
                viewers.append(engine.add(ARRIVALS[step], seed=step))
            for viewer, chunk in engine.step().items():
                print(f"step {step}: viewer {viewer} gets {chunk.frames.shape[1]} frames, from frame {chunk.start}")


if __name__ == "__main__":
    main()
