from tests import hub


def prepare(request):
    hub.for_test(request)
