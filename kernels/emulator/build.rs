//! Builds the three libraries, each in a folder of its own so that a test can leave one out.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=cpp");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("cpp");
    // What an earlier build compiled may not fit this one.
    let _ = fs::remove_dir_all(out.join("cache"));

    let compiler = cc::Build::new().cpp(true).opt_level(2).debug(false).get_compiler();
    let driver = out.join("cuda/libcuda.so");
    let libraries = [
        ("cuda", &["driver.cpp", "context.cpp", "memory.cpp", "threads.cpp", "warps.cpp"][..]),
        ("nvrtc", &["nvrtc.cpp"]),
        ("cublas", &["cublas.cpp"]),
    ];
    for (name, files) in libraries {
        fs::create_dir_all(out.join(name)).unwrap();
        let status = compiler
            .to_command()
            // A fortified `longjmp` will not move between stacks.
            .args(["-std=c++17", "-shared", "-Wall", "-Wextra", "-U_FORTIFY_SOURCE"])
            .arg(format!(
                "-Wl,-Bsymbolic,-z,nodelete,-soname,lib{name}.so{}",
                if name == "cuda" { "" } else { ".13" }
            ))
            .arg(format!("-DCOMPILER={:?}", compiler.path()))
            .arg(format!("-DTWIN={:?}", sources.join("twin")))
            .arg(format!("-DDRIVER={driver:?}"))
            .args(files.iter().map(|file| sources.join(file)))
            .args((name == "cublas").then_some(&driver))
            .args(["-ldl", "-pthread", "-o"])
            .arg(out.join(format!("{name}/lib{name}.so")))
            .status()
            .expect("the emulator needs a C++ compiler");
        assert!(status.success(), "lib{name}.so could not be built");
        // Under the name that is tried first, it is found before any real one.
        let versioned = out.join(format!("{name}/lib{name}.so.13"));
        let _ = fs::remove_file(&versioned);
        fs::hard_link(out.join(format!("{name}/lib{name}.so")), versioned).unwrap();
    }
}
