//! Commands applied to drover's indexed cluster state.
