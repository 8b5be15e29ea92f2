#include "overrides.h"

#include <dlfcn.h>
#include <link.h>

#include <map>
#include <stdexcept>
#include <string_view>

namespace cpu_half {
namespace {

using Overrides = std::map<const void*, const char*>;

Overrides& Declared() {
  static Overrides overrides;
  return overrides;
}

bool IsPaddles(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name.rfind("libpaddle.", 0) == 0 || name.rfind("libphi", 0) == 0;
}

// A library calls another's function through a slot that the loader has filled. A build that
// inlined, renamed or hid the function, or binds it to itself, has no slot that points here.
int CrossOffUsed(dl_phdr_info* library, size_t, void* data) {
  if (!IsPaddles(library->dlpi_name)) return 0;
  std::map<ElfW(Sxword), uintptr_t> entries;
  for (int at = 0; at < library->dlpi_phnum; ++at) {
    if (library->dlpi_phdr[at].p_type != PT_DYNAMIC) continue;
    auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library->dlpi_addr + library->dlpi_phdr[at].p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) entries[entry->d_tag] = entry->d_un.d_val;
  }
  auto& unused = *static_cast<Overrides*>(data);
  const auto cross_off = [&](uintptr_t table, size_t first, size_t bytes) {
    const auto* slots = reinterpret_cast<const ElfW(Rela)*>(table);
    for (size_t at = first; at < bytes / sizeof *slots; ++at)
      unused.erase(*reinterpret_cast<void* const*>(library->dlpi_addr + slots[at].r_offset));
  };
  cross_off(entries[DT_JMPREL], 0, entries[DT_PLTRELSZ]);
  cross_off(entries[DT_RELA], entries[DT_RELACOUNT], entries[DT_RELASZ]);
  return 0;
}

}  // namespace

void Override::Add(const char* name, const void* address) { Declared()[address] = name; }

std::vector<std::string> UnusedOverrides() {
  Overrides unused = Declared();
  dl_iterate_phdr(CrossOffUsed, &unused);
  std::vector<std::string> names;
  for (const auto& [address, name] : unused) names.push_back(name);
  return names;
}

void* OriginalAt(const void* address) {
  Dl_info symbol;
  void* original = dladdr(address, &symbol) && symbol.dli_sname ? dlsym(RTLD_NEXT, symbol.dli_sname) : nullptr;
  if (!original) throw std::runtime_error(std::string("this Paddle has no ") + Declared().at(address));
  return original;
}

}  // namespace cpu_half
