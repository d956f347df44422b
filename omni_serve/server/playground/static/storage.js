// Values that outlast a reload. If the browser forbids storage, they last as long as the page.

export class StoredValue {
  #area;
  #name;
  #value = "";

  /** `area` is "localStorage", or "sessionStorage" for a value that must end with the tab. */
  constructor(area, name) {
    this.#area = area;
    this.#name = `omni-serve-${name}`;
    try {
      this.#value = window[area].getItem(this.#name) ?? "";
    } catch (error) {
      console.info(`${this.#name} cannot be read:`, error);
    }
  }

  get value() {
    return this.#value;
  }

  set value(value) {
    this.#value = value;
    try {
      window[this.#area].setItem(this.#name, value);
    } catch (error) {
      console.info(`${this.#name} will not outlast a reload:`, error);
    }
  }
}
