#![no_main]

#[path = "../../crates/api/src/filter/mod.rs"]
mod filter;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let item = serde_json::json!({"ID": "web", "N": 1.5, "On": true, "Tags": ["a", null], "Meta": {"a": {"b": []}}});
    if let Ok(filter) = text.parse::<filter::Filter>() {
        let _ = filter.admits(&item, || item.clone());
    }
});
