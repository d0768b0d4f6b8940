# shellcheck shell=bash
# Source this after toolchain.sh to install whisper.cpp, ffmpeg, a model and a recording of known words.

# whisper.cpp has a ggml of its own, so it shares no prefix with llama.cpp, and is not put on PATH.
make_whisper() {
    conda_install "$1" whisper.cpp=1.8.3 ffmpeg=9
}

make_whisper_model() {
    mkdir "$1"
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONPATH=${interop:?}/models \
        python "$interop/speech/hf_to_ggml.py" openai/whisper-tiny "$1/f16.bin"
    # conda-forge builds for the oldest processors, on which Q8_0 is three times as fast.
    if ! "${cache:?}/whisper/bin/whisper-quantize" "$1/f16.bin" "$1/tiny.bin" q8_0 >"$1/quantize.log" 2>&1; then
        cat "$1/quantize.log" >&2
        exit 1
    fi
    rm "$1/f16.bin"
}

# conda-forge has no synthesiser. Debian's needs ALSA's library, which came with ffmpeg.
make_recording() {
    local flite=(flite)
    mkdir "$1"
    if command -v apt-get >/dev/null; then
        apt_in "$1/flite" apt-get -qq update
        unpack_debs "$1/flite" flite libflite1
        ln -s "${cache:?}/whisper/lib/libasound.so.2" "$1/flite"
        local libraries=("$1"/flite/usr/lib/*-linux-*)
        flite=(env "LD_LIBRARY_PATH=${libraries[0]}:$1/flite" "$1/flite/usr/bin/flite")
    elif ! command -v flite >/dev/null; then
        echo "flite must be on PATH. Install it: there is no apt-get to fetch it." >&2
        exit 1
    fi
    "${flite[@]}" -voice rms -f "${interop:?}/speech/words.txt" -o "$1/words.wav"
    rm -rf "$1/flite"
}

install_speech() {
    once whisper "${cache:?}/whisper"
    once whisper_model "$cache/whisper_model" "$interop/speech/hf_to_ggml.py" "$interop/models/checkpoint.py" \
        "$cache/whisper/.stamp"
    once recording "$cache/recording" "$interop/speech/words.txt"
}
