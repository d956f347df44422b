// An AudioWorklet: turns the microphone's samples, at any rate, into blocks of 16-bit PCM.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    constructor({ processorOptions: { rate, samples } }) {
      super();
      this.width = sampleRate / rate; // input samples per output sample
      this.block = new Int16Array(samples);
      this.filled = 0;
      this.sum = 0;
      this.weight = 0;
      this.peak = 0;
    }

    // Each output sample is the mean of the input that it covers, which also damps aliasing.
    process([[input = []]]) {
      for (const sample of input) {
        let left = 1;
        while (this.weight + left >= this.width) {
          const part = this.width - this.weight;
          this.emit((this.sum + part * sample) / this.width);
          left -= part;
          this.sum = 0;
          this.weight = 0;
        }
        this.sum += left * sample;
        this.weight += left;
      }
      return true;
    }

    emit(sample) {
      this.peak = Math.max(this.peak, Math.abs(sample));
      this.block[this.filled++] = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
      if (this.filled === this.block.length) {
        this.port.postMessage({ pcm: this.block.buffer, peak: this.peak });
        this.filled = 0;
        this.peak = 0;
      }
    }
  },
);
