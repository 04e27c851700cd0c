//! The `telemetry` block.

use drover_hcl::Node;

use crate::section::Section;

/// What an agent's metrics include.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Telemetry {
    /// Whether a client's metrics have a series for each task: `publish_allocation_metrics`.
    pub tasks: bool,
}

impl Telemetry {
    pub(crate) fn read(&mut self, telemetry: &mut Section<'_>) {
        telemetry.set("publish_allocation_metrics", &mut self.tasks);
        for key in ["prometheus_metrics", "publish_node_metrics"] {
            if telemetry.get(key, Node::boolean) == Some(false) {
                telemetry.note_ignored(key);
            }
        }
        telemetry.ignore(
            "allowed_metadata_keys_in_metrics circonus_api_app circonus_api_token circonus_api_url circonus_broker_id
             circonus_broker_select_tag circonus_check_display_name circonus_check_force_metric_activation
             circonus_check_id circonus_check_instance_id circonus_check_search_tag circonus_check_tags
             circonus_submission_interval circonus_submission_url collection_interval datadog_address datadog_tags
             disable_allocation_hook_metrics disable_dispatched_job_summary_metrics disable_hostname
             disable_quota_utilization_metrics disable_rpc_rate_metrics_labels filter_default
             in_memory_collection_interval in_memory_retention_period include_alloc_metadata_in_metrics prefix_filter
             statsd_address statsite_address use_node_name",
        );
    }
}
