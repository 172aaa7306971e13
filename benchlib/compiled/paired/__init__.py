"""Compiles a v2 transform that is called with an image and its masks, boxes or keypoints.

The transform draws its own parameters, and moves boxes and keypoints itself. So all of a sample follows one
geometry, which is the one that torchvision would have drawn. The image and the masks only note what is done
to them, and are made once, at the end.
"""
