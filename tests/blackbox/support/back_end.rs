//! Which store the tests run on. With `TACHO_TEST_POSTGRES` and `TACHO_TEST_VALKEY`, each gateway that has a
//! configuration file is a replica, in a cluster of its own. The interop suite runs them so.

use std::path::Path;
use std::process::Command;

fn stores() -> Option<(String, String)> {
    std::env::var("TACHO_TEST_POSTGRES").ok().zip(std::env::var("TACHO_TEST_VALKEY").ok())
}

pub fn is_cluster() -> bool {
    stores().is_some()
}

pub fn write_config(file: &Path, config: &str) {
    let Some((postgres, valkey)) = stores().filter(|_| !config.starts_with("cluster = ")) else {
        return std::fs::write(file, config).unwrap();
    };
    let schema =
        format!("test_{:x}", twox_hash::XxHash3_64::oneshot(file.as_os_str().as_encoded_bytes()));
    let create = format!("CREATE SCHEMA IF NOT EXISTS {schema}");
    let created = Command::new("psql").args(["-X", "-c", &create, &postgres]).output().unwrap();
    assert!(created.status.success(), "{created:?}");
    let postgres = format!("{postgres}?options=--search_path%3D{schema}");
    let table = format!("cluster = {{ postgres_url = {postgres:?}, valkey_url = {valkey:?} }}");
    std::fs::write(file, format!("{table}\n{config}")).unwrap();
}
