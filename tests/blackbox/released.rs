//! What earlier releases stored and published still holds. The samples are in `tests/released`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tacho_core::pricing::Sum;

use crate::support::*;
use crate::traffic::assert_agrees_with_usage;

fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(repository("tests/released")).unwrap();
    let folders =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect::<Vec<_>>();
    assert!(!folders.is_empty());
    folders
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let copy = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy);
        } else {
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}

/// Whether `current` has all that `released` has. A list may gain items anywhere.
fn keeps(current: &Value, released: &Value) -> bool {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => released
            .iter()
            .all(|(name, value)| current.get(name).is_some_and(|found| keeps(found, value))),
        (Value::Array(current), Value::Array(released)) => {
            released.iter().all(|item| current.iter().any(|found| keeps(found, item)))
        }
        // A pattern may gain alternatives.
        (Value::String(current), Value::String(released)) if released.starts_with("^(") => {
            let mut alternatives = current.split('|');
            released.split('|').all(|alternative| alternatives.any(|found| found == alternative))
        }
        _ => current == released,
    }
}

/// Older receipts have lines, and a report by unit has them all.
fn assert_lines_add_up(tacho: &Tacho) {
    let billionths =
        |amount: &Value| serde_json::from_value(amount.clone()).map_or(0, |Sum(sum)| sum);
    let mut costs = BTreeMap::<_, i128>::new();
    for receipt in tacho.every("requests?limit=100") {
        let lines = receipt["lines"].as_array().unwrap();
        assert_eq!(
            lines.iter().map(|line| billionths(&line["cost"])).sum::<i128>(),
            billionths(&receipt["cost"])
        );
        for line in lines {
            *costs
                .entry([&receipt["served_model"], &line["unit"]].map(Value::to_string))
                .or_default() += billionths(&line["cost"]);
        }
    }
    assert!(costs.len() >= 2);
    let rows = tacho.every("usage?group_by=served_model,unit");
    for row in rows.iter().filter(|row| !row["unit"].is_null()) {
        let of_lines = costs.remove(&[&row["served_model"], &row["unit"]].map(Value::to_string));
        assert_eq!(billionths(&row["cost"]), of_lines.unwrap_or(0));
    }
    assert_eq!(costs, BTreeMap::new());
    let total = tacho.admin.get("/admin/v1/usage").json()["data"][0]["cost"].take();
    assert_eq!(rows.iter().map(|row| billionths(&row["cost"])).sum::<i128>(), billionths(&total));
}

#[test]
fn a_released_data_folder_opens_whole() {
    let (_upstream, empty) = rig("compatible", "");
    for release in releases() {
        let scratch = tempfile::tempdir().unwrap();
        let data = scratch.path().join("data");
        copy_folder(&release.join("single/data"), &data);
        let expected = read_json(&release.join("single/expected.json"));

        // The second start reads what the first has recovered and migrated.
        let mut first = empty.another_on(&data);
        first.terminate();
        let tacho = first.another();
        for (route, answer) in expected.as_object().unwrap() {
            assert_has(&tacho.admin.get(route).json(), answer.clone());
        }
        assert_lines_add_up(&tacho);
        let requests = &assert_agrees_with_usage(&tacho, "from=2020-01-01")["requests"];
        assert_eq!(*requests, expected["/admin/v1/usage"]["data"][0]["requests"]);
        let status_of =
            |number| tacho.client.bearer(&format!("example-key-{number}")).get("/v1/quota").status;
        assert_eq!([0, 1, 2, 3].map(status_of), [200, 401, 200, 401]);
    }
}

#[test]
fn the_admin_api_keeps_every_released_name_and_type() {
    let (_upstream, tacho) = rig("compatible", "");
    let current = tacho.admin.get("/admin/v1/openapi.json").json();
    for release in releases() {
        let released = read_json(&release.join("openapi.json"));
        for section in ["/paths", "/components/schemas"] {
            for (name, was) in released.pointer(section).unwrap().as_object().unwrap() {
                let is = &current.pointer(section).unwrap()[name];
                assert!(keeps(is, was), "{name} was {was}\nand is {is}");
            }
        }
    }
}
