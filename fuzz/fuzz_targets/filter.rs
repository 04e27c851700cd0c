#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let item = serde_json::json!({"ID": "web", "N": 1.5, "On": true, "Tags": ["a", null], "Meta": {"a": {"b": []}}});
    if let Ok(filter) = text.parse::<drover_filter::Filter>() {
        let _ = filter.matches(&item, || item.clone());
    }
});
