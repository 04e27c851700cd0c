//! A headless Chromium, driven over WebDriver.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::http_config;
use super::{until, until_some};

/// What WebDriver calls an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
pub(crate) const ENTER: &str = "\u{e007}";

/// A Chromium session. Dropping this kills the browser.
pub(crate) struct Browser {
    driver: Child,
    session: String,
    _home: TempDir,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let home = TempDir::new().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path()).process_group(0);
        let mut driver = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port =
            lines.find_map(|line| Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned()));
        let mut browser = Self { driver, session: format!("http://127.0.0.1:{}/session", port.unwrap()), _home: home };
        // Root has no sandbox. No name resolves, so the browser reaches nothing but the tests' own addresses.
        let args = [
            "--headless",
            "--no-sandbox",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
            "--window-size=1300,1000",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"}});
        let made = browser.request("POST", "", json!({"capabilities": {"alwaysMatch": wanted}})).unwrap();
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser
    }

    fn request(&self, method: &str, path: &str, body: Value) -> Result<Value, Value> {
        let agent = http_config().http_status_as_error(false).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.session));
        let mut answer = agent.run(request.body(body.to_string()).unwrap()).unwrap();
        let value =
            serde_json::from_str::<Value>(&answer.body_mut().read_to_string().unwrap()).unwrap()["value"].take();
        if answer.status() == 200 { Ok(value) } else { Err(value) }
    }

    #[track_caller]
    pub(crate) fn open(&self, url: &str) {
        self.request("POST", "/url", json!({"url": url})).unwrap();
        let is_loaded = json!({"script": "return !document.querySelector('#loader')", "args": []});
        until("the page is loaded", || self.request("POST", "/execute/sync", is_loaded.clone()) == Ok(true.into()));
    }

    /// Runs `script` as the body of a function, and returns its result.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> Value {
        self.request("POST", "/execute/sync", json!({"script": script, "args": []})).unwrap()
    }

    /// The text that can be seen in the first element that `selector` finds; none while there is no such element.
    pub(crate) fn text(&self, selector: &str) -> String {
        let script = "return document.querySelector(arguments[0])?.innerText";
        let text = self.request("POST", "/execute/sync", json!({"script": script, "args": [selector]}));
        text.ok().and_then(|text| text.as_str().map(str::to_owned)).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn await_text(&self, selector: &str, wanted: &str) {
        until(&format!("`{selector}` shows {wanted:?}"), || self.text(selector).contains(wanted));
    }

    /// Does something to an element, once it is there and can take that.
    #[track_caller]
    fn act(&self, selector: &str, verb: &str, body: &Value) {
        until_some(&format!("`{selector}` takes a {verb}"), || {
            let found = self.request("POST", "/element", json!({"using": "css selector", "value": selector})).ok()?;
            // A widget is not listening until its module has loaded.
            let is_ready =
                json!({"script": "return !document.querySelector('[data-widget]:not([data-mounted])')", "args": []});
            self.request("POST", "/execute/sync", is_ready).ok().filter(|ready| *ready == true)?;
            self.request("POST", &format!("/element/{}/{verb}", found[ELEMENT].as_str()?), body.clone()).ok()
        });
    }

    #[track_caller]
    pub(crate) fn click(&self, selector: &str) {
        self.act(selector, "click", &json!({}));
    }

    #[track_caller]
    pub(crate) fn press(&self, selector: &str, keys: &str) {
        self.act(selector, "value", &json!({"text": keys}));
    }

    #[track_caller]
    pub(crate) fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", &json!({}));
        self.press(selector, text);
    }

    /// The errors of scripts, and what the content policy has blocked, since this was last asked.
    pub(crate) fn console_errors(&self) -> Vec<String> {
        let log = self.request("POST", "/se/log", json!({"type": "browser"})).unwrap();
        let entries =
            log.as_array().unwrap().iter().filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        entries.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the page\n{}", self.text("body"));
        }
        kill_process_group(Pid::from_child(&self.driver), Signal::KILL).ok();
        self.driver.wait().ok();
    }
}
