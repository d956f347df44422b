"""The one loop of every codec talker. A family subclasses `FrameModel` and `FrameTalker`."""
