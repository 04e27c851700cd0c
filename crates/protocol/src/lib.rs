//! Messages and trust between drover agents.
