// A mock of NVML.
// A card in a narrow slot, with MIG on and persistence mode off. Only the first device is known.
#include <string.h>
#define GIVES(name, value) int nvmlDeviceGet##name(void *d, unsigned *out) { *out = value; return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "580.1"); return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **out) {
    *out = out;
    return strcmp(id, "FFFE:01:00.0") ? 6 : 0;
}
int nvmlDeviceGetMigMode(void *d, unsigned *now, unsigned *next) { *now = *next = 1; return 0; }
GIVES(PersistenceMode, 0) GIVES(PerformanceState, 2) GIVES(PowerUsage, 75000)
GIVES(EnforcedPowerLimit, 700000) GIVES(CurrPcieLinkGeneration, 4) GIVES(CurrPcieLinkWidth, 8)
GIVES(MaxPcieLinkGeneration, 5) GIVES(MaxPcieLinkWidth, 16)
