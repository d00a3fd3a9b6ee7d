"""A ROS bag to frames: its topics, its images and its tf tree. This needs the `ros` extra."""
